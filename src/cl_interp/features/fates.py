"""What became of a feature, judged against the noise between independent fits."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.features.geometry import capacity, readout_angle, strength

FATES = ("kept", "faded", "overlapped", "misaligned", "deleted", "new")
GONE = 0.1
"""The share of its strength below which a feature counts as absent from a checkpoint."""


class Changes(NamedTuple):
    """How each feature changed between two checkpoints. A positive value is a change for the
    worse."""

    fading: Tensor
    """log(strength before / strength after)"""
    misalignment: Tensor
    """The rise in readout angle, in degrees."""
    overlap: Tensor
    """log(capacity before / capacity after)"""
    alignment_kept: Tensor
    """The ratio of the cosines of the readout angles, after to before."""


@dataclass(frozen=True)
class Thresholds:
    """The least changes that earn a fate. The defaults are floors: noise only raises them."""

    fading: float = math.log(1.25)
    misalignment: float = 5.0
    overlap: float = math.log(1.25)


def changes(
    directions: Float[Tensor, "2 feature width"], readouts: Float[Tensor, "2 #feature width"]
) -> Changes:
    """From each feature's direction and readout, before and after."""
    lengths, shares = strength(directions).log(), capacity(directions).log()
    angles = readout_angle(directions, readouts)
    cosines = angles.deg2rad().cos()
    kept = torch.where(cosines[0] > 0, cosines[1] / cosines[0], 1)
    return Changes(lengths[0] - lengths[1], angles[1] - angles[0], shares[0] - shares[1], kept)


def thresholds(first: Changes, second: Changes) -> Thresholds:
    """Twice the standard error of each change, from the same features in fits to two halves."""

    def above_noise(name: str) -> float:
        gaps = (getattr(first, name) - getattr(second, name)).abs()
        gaps = gaps[gaps.isfinite()]
        # A fit to the whole varies as the halves' mean does; their median gap is 1.349 times that.
        noise = 2 * float(gaps.median()) / 1.349 if len(gaps) else 0.0
        return max(noise, getattr(Thresholds, name))

    return Thresholds(above_noise("fading"), above_noise("misalignment"), above_noise("overlap"))


def fates(change: Changes, least: Thresholds | None = None) -> list[str]:
    """Each feature's fate. One that both faded and turned gets whichever cost it more support, and
    since either can lower capacity, "overlapped" is for features that did neither."""
    least = least or Thresholds()
    faded, misaligned = change.fading > least.fading, change.misalignment > least.misalignment
    turned_more = change.alignment_kept < (-change.fading).exp()
    rules = {
        "deleted": change.fading >= -math.log(GONE),
        "new": change.fading <= math.log(GONE),
        "misaligned": misaligned & (turned_more | ~faded),
        "faded": faded,
        "overlapped": change.overlap > least.overlap,
        "kept": torch.ones_like(faded),
    }
    first = torch.stack(list(rules.values())).byte().argmax(0)
    return [list(rules)[rule] for rule in first.tolist()]
