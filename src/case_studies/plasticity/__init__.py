"""*The Dual Nature of Plasticity Loss in Deep Continual Learning* (NeurIPS 2025)."""

from case_studies.plasticity.experiments import experiments
from case_studies.plasticity.findings import claims, sections
from case_studies.study import CaseStudy

STUDY = CaseStudy("The dual nature of plasticity loss", experiments, claims, sections)
