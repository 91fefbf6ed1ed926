"""Whether two checkpoints' activations can be compared unit by unit, and on what scale."""

import math
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from cl_interp.features.geometry import unit

SIGNIFICANT = 3.0
"""Standard deviations by which units must match better than shuffled units do."""
NEARLY_EQUAL = 0.95
"""A cosine that shows a match even among too few units for that test."""
_ROWS = 512


@dataclass(frozen=True)
class Coordinates:
    """How a later checkpoint's units stand to an earlier one's."""

    related: bool
    """Whether the activations or the readouts still match unit by unit. Neither does in networks
    that were trained apart."""
    scale: float
    """The overall growth of the activations that the later readout undoes."""


def compare_coordinates(
    activations: Float[Tensor, "2 row width"], gradients: Float[Tensor, "2 row width"]
) -> Coordinates:
    """From both checkpoints' centred activations on the same rows, and their readouts' gradients.

    The scale is read off whichever of the two has changed less in shape. So it is 1 under a frozen
    head, and 1 for a frozen layer, and it follows any rescaling that leaves the logits alone.
    """
    layer, readout = _cosine(activations), _cosine(gradients)
    lengths = gradients.flip(0) if readout >= layer - 1e-6 and readout > 0 else activations
    scale = float(lengths[1].norm() / lengths[0].norm())
    related = max(layer, readout) > NEARLY_EQUAL or _match(activations) or _match(gradients)
    return Coordinates(related, scale if 0 < scale < math.inf else 1.0)


def _cosine(both: Float[Tensor, "2 row width"]) -> float:
    first, second = unit(both.flatten(1).double())
    return float(first @ second)


def _match(both: Float[Tensor, "2 row width"]) -> bool:
    """A permutation test of the trace of the units' cross-covariance, by its normal limit."""
    both = both[:, :: math.ceil(both.shape[1] / _ROWS)].double()
    first, second = both - both.mean(2, keepdim=True)
    variance = ((first @ first.T) * (second @ second.T)).sum() / max(both.shape[2] - 1, 1)
    return bool((first * second).sum() > SIGNIFICANT * variance.sqrt())
