"""Deep against shallow forgetting, the buffer's artefacts (arXiv 2512.07400), and head repair."""

from functools import partial
from typing import Any

from cl_interp.analyses.analysis import Analysis, BuiltIn, section_of
from cl_interp.analyses.probes.discriminant import discriminant, mean_inflation
from cl_interp.analyses.probes.gaussians import Memory, Views, remember, repaired_head
from cl_interp.analyses.probes.logistic import fit_probe
from cl_interp.analyses.probes.tables import compute, repair
from cl_interp.errors import require_positive

__all__ = [
    "ANALYSIS",
    "Memory",
    "Views",
    "analysis",
    "discriminant",
    "fit_probe",
    "mean_inflation",
    "remember",
    "repair",
    "repaired_head",
]


def analysis(c: float = 100.0, memory: int = 2**30, standardise: bool = True) -> Analysis:
    """The analysis, at every recorded site. `c` is scikit-learn's `C`, for activations that are
    divided by their overall spread unless `standardise` is off. Where a checkpoint's training
    activations would take over `memory` bytes, its probes are fitted on a sample."""
    require_positive(c=c, memory=memory)
    settings: dict[str, Any] = {"c": c, "memory": memory, "standardise": standardise}
    return BuiltIn("probes", partial(compute, **settings), section_of(__name__), settings)


ANALYSIS = analysis()
