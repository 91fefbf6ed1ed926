"""Finite-time Lyapunov exponents: how much a network stretches the space around each image."""

from functools import partial

from cl_interp.analyses.analysis import Analysis, BuiltIn, section_of
from cl_interp.analyses.ftle.exponents import Exponents, differentiable_ftle, ftle
from cl_interp.analyses.ftle.tables import compute
from cl_interp.analyses.ftle.units import dead_units, feature_rank, trend
from cl_interp.errors import require_positive
from cl_interp.models.sites import FEATURES

__all__ = [
    "ANALYSIS",
    "Exponents",
    "analysis",
    "dead_units",
    "differentiable_ftle",
    "feature_rank",
    "ftle",
    "trend",
]


def analysis(
    site: str = FEATURES, images: int = 128, tolerance: float = 0.01, every_task: bool = False
) -> Analysis:
    """The analysis up to any site, recorded or not, on `images` test images of each task.

    A checkpoint is measured on its own task, the first, and any whose account ends at it; or,
    with `every_task`, on all that it has learned.
    """
    require_positive(images=images, tolerance=tolerance)
    settings = {"site": site, "images": images, "tolerance": tolerance, "every_task": every_task}
    return BuiltIn("ftle", partial(compute, **settings), section_of(__name__), settings)  # type: ignore[arg-type]


ANALYSIS = analysis()
