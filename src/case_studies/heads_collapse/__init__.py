"""*Heads Collapse, Features Stay: Why Replay Needs Big Buffers* (arXiv 2512.07400)."""

from case_studies.heads_collapse.claims import claims
from case_studies.heads_collapse.experiments import experiments
from case_studies.heads_collapse.sections import sections
from case_studies.study import CaseStudy

STUDY = CaseStudy("Heads collapse, features stay", experiments, claims, sections)
