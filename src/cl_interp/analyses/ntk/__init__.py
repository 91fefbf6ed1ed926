"""Forecasts of forgetting from the neural tangent kernel (arXiv 2606.18024)."""

from functools import partial

from cl_interp.analyses.analysis import Analysis, BuiltIn, section_of
from cl_interp.analyses.ntk.drift import (
    Agreement,
    Modes,
    agreement,
    principal_angles,
    vulnerable_rank,
)
from cl_interp.analyses.ntk.head import HeadKernel
from cl_interp.analyses.ntk.risk import Risk, at_risk
from cl_interp.analyses.ntk.settings import Settings
from cl_interp.analyses.ntk.tables import compute
from cl_interp.analyses.ntk.tangent import NetworkKernel

__all__ = [
    "ANALYSIS",
    "Agreement",
    "HeadKernel",
    "Modes",
    "NetworkKernel",
    "Risk",
    "Settings",
    "agreement",
    "analysis",
    "at_risk",
    "principal_angles",
    "vulnerable_rank",
]


def analysis(**settings: object) -> Analysis:
    """The analysis, with any fields of `Settings`."""
    chosen = Settings(**settings)  # type: ignore[arg-type]
    return BuiltIn("ntk", partial(compute, settings=chosen), section_of(__name__), vars(chosen))


ANALYSIS = analysis()
