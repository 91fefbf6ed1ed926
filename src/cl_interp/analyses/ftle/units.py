"""The signs of lost plasticity that are read beside the exponents."""

from math import log
from typing import Literal

from jaxtyping import Bool, Float
from torch import Tensor

from cl_interp.analyses.moments import ROUNDING, class_moments, effective_rank, spectrum

STEADY = 1.5
"""The factor by which σ_max must change before the geometry is said to have moved (ours)."""


def dead_units(features: Float[Tensor, "image width"]) -> Bool[Tensor, " width"]:
    """The units that have one value for every image."""
    return features.amax(0) - features.amin(0) <= ROUNDING * features.abs().amax(0)


def feature_rank(features: Float[Tensor, "image width"]) -> float:
    """The effective rank of the centred features."""
    one_class = features.new_zeros(len(features)).long()
    return effective_rank(spectrum(class_moments(features, one_class).covariance))


def trend(first: float, last: float) -> Literal["collapsing", "stretching", "steady"]:
    """The word for a typical exponent's move from `first` to `last`."""
    if last < first - log(STEADY):
        return "collapsing"
    return "stretching" if last > first + log(STEADY) else "steady"
