"""*The Dual Nature of Plasticity Loss in Deep Continual Learning* (NeurIPS 2025)."""

from case_studies.plasticity import experiments, findings
from case_studies.study import CaseStudy

STUDY = CaseStudy(
    "The dual nature of plasticity loss",
    experiments.experiments,
    findings.claims,
    findings.sections,
)
