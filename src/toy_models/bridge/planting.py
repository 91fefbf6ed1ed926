"""A toy in which every feature's fate is planted."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cl_interp.features.geometry import unit
from toy_models.bridge.toy import Toy, as_study
from toy_models.reader import Reader
from toy_models.tasks import Task, seeded

COUNTS = {"kept": 40, "faded": 16, "overlapped": 8, "misaligned": 16, "deleted": 16, "new": 24}
WIDTH, CLASSES = 48, 4
ACTIVE = 4
"""How many features fire at once, on average."""
SUPPORT = 0.4
"""The cosine between a feature and the head's row for its class."""


def planted(seed: int = 0) -> Toy:
    """120 features of unequal length and frequency in 48 dimensions, under a frozen head.

    A faded feature keeps 25–45% of its length. A misaligned one keeps its length and turns to
    another class. An overlapped one has a dimension nearly to itself and stays as it was, while two
    stronger, new features settle beside it. The second task uses the new features and half of the
    kept ones.
    """
    generator = seeded(seed)
    fates = [fate for fate, count in COUNTS.items() for _ in range(count)]
    has = {fate: torch.tensor([f == fate for f in fates]) for fate in COUNTS}
    index = torch.arange(len(fates))
    label, shared = index % CLASSES, has["kept"] & (index < COUNTS["kept"] // 2)
    victims = index[has["overlapped"]]
    intruders, beside = index[has["new"]][: 2 * len(victims)], victims.repeat(2)

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(len(fates), generator=generator)

    def unread() -> Tensor:
        """A random direction for each feature, where neither the head nor a victim is."""
        draws = torch.randn(len(fates), WIDTH - 2 * CLASSES, generator=generator)
        draws[:, : len(victims)] = 0
        return unit(draws)

    own, length, frequency = unread(), uniform(0.8, 1.2), uniform(0.6, 1.4)
    own[victims] = torch.eye(len(victims), own.shape[1])
    own[intruders] = unit(own[beside] + 0.5 * own[intruders])
    length[intruders], frequency[intruders] = 1.8 * length[beside], frequency[beside]
    uses = (~has["new"], has["new"] | shared)
    # Strength is measured for a latent of unit RMS, and the second task's features fire more often.
    length[has["new"]] *= (uses[1].sum() / uses[0].sum()).sqrt()

    def directions(label: Tensor, own: Tensor) -> Tensor:
        read = torch.cat([SUPPORT * one_hot(label) * used[:, None] for used in uses], 1)
        rest = (1 - read.square().sum(1, keepdim=True)).sqrt() * own
        return length[:, None] * torch.cat([read, rest], 1)

    before, after = directions(label, own), directions(label, own)
    after[has["faded"]] *= uniform(0.25, 0.45)[has["faded"], None]
    turned = directions((label + 1) % CLASSES, unit(own + unread()))
    after[has["misaligned"]] = turned[has["misaligned"]]
    after[has["deleted"]] = before[has["new"]] = 0

    votes = one_hot(label) * length[:, None]
    tasks = [Task(ACTIVE * frequency * used / used.sum(), votes) for used in uses]
    # No feature or class lies along an axis of the activations.
    turn = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=generator)).Q
    probes = turn[: 2 * CLASSES].unflatten(0, (2, CLASSES))
    readers = [Reader(phi @ turn, probes) for phi in (before, after)]
    return Toy(as_study(readers, tasks, generator), readers, fates)
