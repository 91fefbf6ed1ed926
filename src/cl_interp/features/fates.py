"""A feature's fate: the kind of change that it went through between two checkpoints."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.features.geometry import capacity, readout_angle, strength

FATES = ("kept", "faded", "overlapped", "misaligned", "deleted", "new")

GONE = 0.1
"""The share of its strength below which a feature counts as absent from a checkpoint."""
REMNANT = 0.5
"""The share of its strength below which what is left of a feature may point anywhere."""
CHANGED = 0.8
"""The share of its strength or capacity below which a feature has changed."""
INFORMATION_LOST = 0.9
"""The share of its recoverability below which a feature has lost information."""
TURNED = 5.0
"""The rise in readout angle, in degrees, from which a feature has turned."""


@dataclass(frozen=True)
class Changes:
    """How each feature changed. But for the angle, each is a ratio: after over before."""

    strength: Float[Tensor, " feature"]
    recoverability: Float[Tensor, " feature"]
    capacity: Float[Tensor, " feature"]
    readout_angle: Float[Tensor, " feature"]
    """The rise, in degrees."""


def changes(
    directions: Float[Tensor, "2 feature width"],
    readouts: Float[Tensor, "2 #feature width"],
    recoverability: Float[Tensor, " feature"] | None = None,
) -> Changes:
    """From each feature's direction and readout, before and after, and the share of its
    `recoverability` that it kept: by default, all."""
    lengths, shares = strength(directions), capacity(directions)
    angles = readout_angle(directions, readouts)
    kept = torch.ones_like(lengths[0]) if recoverability is None else recoverability
    return Changes(lengths[1] / lengths[0], kept, shares[1] / shares[0], angles[1] - angles[0])


def fates(change: Changes) -> list[str]:
    """Each feature's fate: that of the first rule that it meets.

    Strength and recoverability come first, because angles and capacity cannot tell fading from
    turning. A measured feature is a coalition of true ones, so it turns when some of them fade, and
    it shortens somewhat when they turn apart. Only fading loses information.
    """
    weaker = change.strength < CHANGED
    lost = weaker & (change.recoverability < INFORMATION_LOST)
    rules = [
        ("deleted", change.strength <= GONE),
        ("new", change.strength >= 1 / GONE),
        ("faded", (change.strength < REMNANT) | lost),
        ("misaligned", change.readout_angle > TURNED),
        ("faded", weaker),
        ("overlapped", change.capacity < CHANGED),
        ("kept", torch.ones_like(weaker)),
    ]
    first = torch.stack([met for _, met in rules]).byte().argmax(0)
    return [rules[rule][0] for rule in first.tolist()]
