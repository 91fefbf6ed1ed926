"""*Putting a Face to Forgetting* (arXiv 2601.22012)."""

from case_studies.face_to_forgetting.experiments import experiments
from case_studies.face_to_forgetting.findings import claims, sections
from case_studies.study import CaseStudy

STUDY = CaseStudy("Putting a face to forgetting", experiments, claims, sections)
