"""*Catastrophic Forgetting is Low-Rank* (arXiv 2606.18024)."""

from case_studies.low_rank.experiments import experiments
from case_studies.low_rank.findings import claims, sections
from case_studies.study import CaseStudy

STUDY = CaseStudy("Catastrophic forgetting is low-rank", experiments, claims, sections)
