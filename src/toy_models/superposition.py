"""The ReLU-output model of Elhage et al. (2022), trained on one set of features after another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Generator, Tensor

from cl_interp.features.geometry import capacity, drift_angle, strength
from cl_interp.progress import progress
from toy_models.tasks import sample, seeded

DENSITIES = (0.5, 0.25, 0.1, 0.03)
RATIOS = (0.25, 0.5, 1.0, 2.0, 4.0)
"""Each task's features for each dimension."""
WIDTH, TASKS = 8, 3
FOLLOWED = 64
"""How many features are followed at each point of the sweep: small models get more seeds."""
STEPS, BATCH, RATE = 600, 192, 0.02
LEAST_IMPORTANCE = 0.3
"""Within a task, importance falls geometrically from 1 to this."""


@dataclass(frozen=True)
class Autoencoder:
    """`f̂ = ReLU(f Φ Φᵀ + b)`. Leading axes are batch axes."""

    directions: Float[Tensor, "*batch feature width"]
    bias: Float[Tensor, "*batch feature"]

    def errors(
        self, features: Float[Tensor, "... example feature"]
    ) -> Float[Tensor, "... feature"]:
        """Each feature's mean squared error."""
        rebuilt = (features @ self.directions @ self.directions.mT + self.bias[..., None, :]).relu()
        return (rebuilt - features).square().mean(-2)


def learn(
    model: Autoencoder,
    density: Float[Tensor, "... feature"],
    importance: Float[Tensor, "... feature"],
    generator: Generator,
    steps: int = STEPS,
    every: int | None = None,
) -> list[Autoencoder]:
    """Adam on fresh batches, with a rate that falls to 0. Returns the model after every `every`
    steps if that is given, and at the end."""
    weights = [w.clone().requires_grad_() for w in (model.directions, model.bias)]
    optimiser, path = torch.optim.Adam(weights, fused=True), []
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = RATE * (1 - (step - 1) / steps)
        optimiser.zero_grad()
        errors = Autoencoder(*weights).errors(sample(density, BATCH, generator))
        (importance * errors).sum().backward()
        optimiser.step()
        if step == steps or (every and step % every == 0):
            path.append(Autoencoder(*(w.detach().clone() for w in weights)))
    return path


def learn_in_turn(
    per_task: int,
    width: int,
    density: Float[Tensor, "..."],
    generator: Generator,
    *,
    tasks: int = TASKS,
    steps: int = STEPS,
    every: int | None = None,
    score_absent: bool = True,
) -> list[list[Autoencoder]]:
    """Each task's path, for a network per density. Task `t` fires the `t`-th run of features.

    The loss covers the outputs of every task so far, so an old feature's output should be 0.
    Without `score_absent` it covers the present task's alone.
    """
    owner = torch.arange(tasks * per_task) // per_task
    start = 0.1 * torch.randn(*density.shape, len(owner), width, generator=generator)
    model, paths = Autoencoder(start, torch.zeros(start.shape[:-1])), []
    for task in range(tasks):
        scored = owner <= task if score_absent else owner == task
        importance = _importance(per_task).repeat(tasks) * scored
        fires = density[..., None] * (owner == task)
        paths.append(learn(model, fires, importance, generator, steps, every))
        model = paths[-1][-1]
    return paths


def sweep(
    seed: int = 0,
    ratios: Sequence[float] = RATIOS,
    densities: Sequence[float] = DENSITIES,
    followed: int = FOLLOWED,
    steps: int = STEPS,
) -> pd.DataFrame:
    """`first_task`, with a row for each ratio, later checkpoint, density, seed and feature."""
    tables = []
    for ratio in progress(ratios, "Training", "sizes"):
        generator, per_task = seeded(seed), round(ratio * WIDTH)
        seeds = math.ceil(followed / per_task)
        density = torch.tensor(densities)[:, None].expand(-1, seeds)
        paths = learn_in_turn(per_task, WIDTH, density, generator, steps=steps)
        for after in range(1, TASKS):
            columns = first_task(
                paths[0][-1], paths[after][-1], per_task, density, seeded(seed + 1)
            )
            index = pd.MultiIndex.from_product(
                [[ratio], [after], densities, range(seeds), range(per_task)],
                names=["ratio", "after", "density", "seed", "feature"],
            )
            tables.append(pd.DataFrame({k: v.flatten().numpy() for k, v in columns.items()}, index))
    return pd.concat(tables).reset_index()


def first_task(
    before: Autoencoder,
    after: Autoencoder,
    per_task: int,
    density: Float[Tensor, "..."],
    generator: Generator,
) -> dict[str, Tensor]:
    """What became of each of the first task's features.

    A *score* is the share of a feature's mean square that the model rebuilds, on the first task's
    inputs: 1 is perfect, and 0 is what answering 0 gets. `score_old_bias` is the later model's with
    the earlier biases.
    """
    fires = density[..., None] * (torch.arange(before.bias.shape[-1]) < per_task)
    features = sample(fires, 4096, generator)

    def score(model: Autoencoder) -> Tensor:
        return 1 - model.errors(features) / features.square().mean(-2)

    columns = {
        "importance": _importance(per_task).expand(*density.shape, -1),
        "score_old_bias": score(replace(after, bias=before.bias)),
        "drift_angle": drift_angle(before.directions, after.directions),
    }
    for name, model in {"before": before, "after": after}.items():
        columns[f"score_{name}"] = score(model)
        columns[f"strength_{name}"] = strength(model.directions)
        columns[f"capacity_{name}"] = capacity(model.directions)
        columns[f"bias_{name}"] = model.bias
    return {name: values[..., :per_task] for name, values in columns.items()}


def _importance(per_task: int) -> Tensor:
    return LEAST_IMPORTANCE ** torch.linspace(0, 1, per_task)
