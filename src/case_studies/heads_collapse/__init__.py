"""*Heads Collapse, Features Stay: Why Replay Needs Big Buffers* (arXiv 2512.07400)."""

from case_studies.heads_collapse import claims, experiments, sections
from case_studies.study import CaseStudy

STUDY = CaseStudy(
    "Heads collapse, features stay", experiments.experiments, claims.claims, sections.sections
)
