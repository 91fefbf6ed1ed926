"""*Putting a Face to Forgetting* (arXiv 2601.22012)."""

from case_studies.face_to_forgetting import experiments, findings
from case_studies.study import CaseStudy

STUDY = CaseStudy(
    "Putting a face to forgetting", experiments.experiments, findings.claims, findings.sections
)
