"""The best and worst cases of a one-layer reader, the map between them, and each mechanism."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from cl_interp.features.geometry import capacity, readout_angle, strength
from toy_models.closed_forms import loss_rise
from toy_models.reader import Reader, expected_loss, random_reader, silent_loss
from toy_models.tasks import Task, random_task, seeded
from toy_models.training import Training, learn

PER_TASK, WIDTH, DENSITY, SEEDS = 16, 8, 0.1, 8
CASES = {
    "orthogonal probes": (90.0, 1.0),
    "disjoint features": (0.0, 0.0),
    "parallel probes": (0.0, 1.0),
    "opposite probes": (180.0, 1.0),
}
"""The two best cases and the two worst: degrees between the probes, and the share of features
that the tasks have in common."""


@dataclass(frozen=True)
class Map:
    """The rise in the old task's relative error."""

    angles: Float[Tensor, " angle"]
    overlaps: Float[Tensor, " overlap"]
    predicted: Float[Tensor, "overlap angle seed"]
    measured: Float[Tensor, "overlap angle seed"]


@dataclass(frozen=True)
class Episode:
    """One network in two dimensions, at moments through its training."""

    path: Sequence[Reader]
    old: Task
    new: Task

    @property
    def old_error(self) -> Float[Tensor, " moment"]:
        """The old task's relative error."""
        losses = torch.stack([expected_loss(reader, self.old, 0) for reader in self.path])
        return losses / silent_loss(self.old)

    def watched(self, moment: int) -> dict[str, float]:
        """The geometry of feature 0, against the old task's probe."""
        phi, probe = self.path[moment].directions, self.path[moment].probe(0)
        return {
            "strength": float(strength(phi)[0]),
            "capacity": float(capacity(phi)[0]),
            "readout_angle": float(readout_angle(phi, probe)[0]),
        }


def forgetting_map(seed: int = 0, same_targets: bool = False) -> Map:
    """Sweep the angle between the probes against the share of features in common, in one batch.

    The new task asks for one fixed change `δ` at every point. With `same_targets` it asks for the
    old task's targets instead, so that `δ` depends on the angle.
    """
    angles = torch.linspace(0, 180, 13, dtype=torch.float64)
    overlaps = torch.linspace(0, 1, 9, dtype=torch.float64)
    generator = seeded(seed)
    start = random_reader(2 * PER_TASK, WIDTH, generator, batch=(SEEDS,), dtype=torch.float64)
    start = replace(start, probes=_probes(angles[:, None], WIDTH))
    old = random_task(_density(PER_TASK, 1.0, DENSITY).expand(SEEDS, -1), generator)
    density = _density(PER_TASK, overlaps[:, None, None, None], DENSITY)
    training = Training(steps=60, rate=15.0)

    before = learn(start, old, 0, training)[-1]
    delta = random_task(old.density, generator).weights
    new = Task(density, old.weights) if same_targets else _asking(before, density, delta)
    after = learn(before, new, 1, training)[-1]
    predicted = loss_rise(before.directions, before.probe(0), old, before.probe(1), new)
    measured = expected_loss(after, old, 0) - expected_loss(before, old, 0)
    return Map(angles, overlaps, predicted / silent_loss(old), measured / silent_loss(old))


def case_episodes(seed: int = 0) -> dict[str, Episode]:
    """The old task and then the new, with three features each in two dimensions: each of `CASES`,
    and probes at 45° that stay fixed or are learned."""
    start = random_reader(6, 2, seeded(seed), dtype=torch.float64)
    targets = torch.tensor([1.0, -0.8, 0.5, 0.9, -0.6, -1.1], dtype=torch.float64)[:, None]
    old = Task(_density(3, 1.0, 0.3), targets)

    def episode(angle: float, overlap: float, learn_probes: bool = False) -> Episode:
        training = Training(steps=100, rate=0.7, learn_probes=learn_probes)
        probes = _probes(torch.tensor(angle, dtype=torch.float64), 2)
        first = learn(replace(start, probes=probes), old, 0, training, every=4)
        new = _asking(first[-1], _density(3, overlap, 0.3), -targets)
        return Episode(first + learn(first[-1], new, 1, training, every=4)[1:], old, new)

    return {name: episode(*case) for name, case in CASES.items()} | {
        "probes at 45°, fixed": episode(45.0, 1.0),
        "probes at 45°, learned": episode(45.0, 1.0, learn_probes=True),
    }


def mechanism_episodes() -> dict[str, Episode]:
    """Four new tasks for one solved network. Each changes one measure of feature 0 and no other."""
    phi = torch.tensor([[0.8, 0.6], [-0.56, -0.42], [0.6, -0.8], [0.0, 0.0]], dtype=torch.float64)
    along = float(torch.atan2(phi[0, 1], phi[0, 0]).rad2deg())
    density = torch.full((4,), 0.3, dtype=torch.float64)
    newcomer = torch.eye(4, dtype=torch.float64)[:, 3:]

    def episode(angle: float, factor: float = 1.0, arrival: float = 0.0) -> Episode:
        """The new task scales every reading of its probe, and may give feature 3 one."""
        start = Reader(phi, _probes(torch.tensor(angle, dtype=torch.float64), 2))
        old = Task(density, phi @ start.probe(0).T)
        new = Task(density, factor * phi @ start.probe(1).T + arrival * newcomer)
        return Episode(learn(start, new, 1, Training(steps=120, rate=1.0), every=4), old, new)

    return {
        "fading": episode(along, factor=0.3),
        "overlap": episode(along, arrival=1.4),
        # Negating every reading is a reflection, which keeps all lengths and overlaps.
        "misalignment": episode(150.0, factor=-1.0),
        "harmless overlap": episode(90.0, arrival=1.6),
    }


def _probes(degrees: Tensor, width: int) -> Tensor:
    """Two probes of length 1: the old along the first axis, the new at an angle to it."""
    radians = torch.stack([0 * degrees, degrees], -1).deg2rad()
    return pad(torch.stack([radians.cos(), radians.sin()], -1), (0, width - 2))[..., None, :]


def _density(per_task: int, overlap: Tensor | float, density: float) -> Tensor:
    """A run of features that has the given share in common with the first `per_task`."""
    place = torch.arange(2 * per_task, dtype=torch.float64) - (1 - overlap) * per_task
    return density * ((place >= 0) & (place < per_task)).double()


def _asking(reader: Reader, density: Tensor, delta: Tensor) -> Task:
    """The task that needs probe 1's readings to change by `delta`."""
    return Task(density, reader.directions @ reader.probe(1).mT + delta)
