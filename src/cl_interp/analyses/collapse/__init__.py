"""Neural collapse across checkpoints (arXiv 2512.07400): the geometry of the class means."""

from functools import partial

from cl_interp.analyses.analysis import Analysis, BuiltIn, section_of
from cl_interp.analyses.collapse.geometry import (
    ActiveSplit,
    Collapse,
    active_split,
    mean_spectrum,
    nearest_mean,
    neural_collapse,
    signal_to_noise,
)
from cl_interp.analyses.collapse.tables import compute
from cl_interp.analyses.moments import Moments, class_moments, effective_rank, rank
from cl_interp.errors import require_positive
from cl_interp.models.sites import FEATURES

__all__ = [
    "ANALYSIS",
    "ActiveSplit",
    "Collapse",
    "Moments",
    "active_split",
    "analysis",
    "class_moments",
    "effective_rank",
    "mean_spectrum",
    "nearest_mean",
    "neural_collapse",
    "rank",
    "signal_to_noise",
]


def analysis(site: str = FEATURES, decay: float | None = None) -> Analysis:
    """The analysis at a recorded site. `decay` is what weight decay alone leaves of a weight over
    one task, `(1 − ηλ)^steps`, to compare the old means' decay with."""
    require_positive(decay=decay)
    return BuiltIn(
        "collapse",
        partial(compute, site=site, decay=decay),
        section_of(__name__),
        {"site": site, "decay": decay},
    )


ANALYSIS = analysis()
