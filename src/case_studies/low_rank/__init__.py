"""*Catastrophic Forgetting is Low-Rank* (arXiv 2606.18024)."""

from case_studies.low_rank import experiments, findings
from case_studies.study import CaseStudy

STUDY = CaseStudy(
    "Catastrophic forgetting is low-rank",
    experiments.experiments,
    findings.claims,
    findings.sections,
)
