"""The account: a decomposition of the score lost between two checkpoints into its causes.

It needs no dictionary. A score is any number for each example, such as 1 if it is classified
rightly and 0 if not.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import product
from math import factorial, hypot, nan
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

PARTS = ("competition", "misalignment", "degradation")
"""The three ways to lose accuracy."""
MISALIGNMENTS = ("shift", "readout", "drift")
CAUSES = ("competition", *MISALIGNMENTS, "degradation")
"""The same, with misalignment split."""


class Estimate(NamedTuple):
    """A mean over test examples, with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Account:
    """What a task lost, and to what. Competition, misalignment and degradation sum to `lost`."""

    lost: Estimate
    competition: Estimate
    """Lost to the classes of other tasks."""
    misalignment: Estimate
    """Still in the activations, but not read. It is the sum of the last three fields, which are
    None where the two checkpoints' units cannot be compared."""
    degradation: Estimate
    """Lost to every linear reader."""
    shift: Estimate | None = None
    """The mean activation moved."""
    readout: Estimate | None = None
    """What follows the site changed."""
    drift: Estimate | None = None
    """The activations moved about their mean."""

    def estimates(self) -> dict[str, Estimate | None]:
        """Every field, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def columns(self) -> dict[str, float]:
        """Every field with its `_low` and `_high`, as the tables have them; NaN for None."""
        row: dict[str, float] = {}
        for name, estimate in self.estimates().items():
            row[name], row[f"{name}_low"], row[f"{name}_high"] = estimate or (nan, nan, nan)
        return row


@dataclass(frozen=True)
class CheckpointState:
    """One checkpoint's view of some examples, in the units of the earlier checkpoint."""

    activations: Float[Tensor, "image position width"]
    mean: Float[Tensor, "position width"]
    score: Callable[[Tensor], Tensor]
    """Its readout's score for each example, within the task, from any activations."""
    real: Float[Tensor, " image"]
    """That score for its own activations."""


class Unchanged(NamedTuple):
    """Which of `MISALIGNMENTS` have two versions that are equal."""

    shift: bool = False
    readout: bool = False
    drift: bool = False


def coalitions(
    before: CheckpointState,
    after: CheckpointState,
    predicted: Float[Tensor, "image position width"],
    unchanged: Unchanged,
) -> Float[Tensor, "2 2 2 image"]:
    """The score of each coalition of the two checkpoints. The axes are `MISALIGNMENTS`.

    Index 1 takes the later checkpoint's mean, readout, or centred activations. Index 0 takes the
    earlier one's mean or readout, or `predicted`: its centred activations as predicted from the
    later ones. Versions that are `unchanged` share one evaluation, so they differ by exactly zero.
    """
    states = (before, after)

    @cache
    def score(mean: int, readout: int, centred: int) -> Tensor:
        if mean and centred and (readout or (unchanged.shift and unchanged.drift)):
            return states[readout].real
        h = after.activations - after.mean if centred else predicted
        return states[readout].score(h + states[mean].mean)

    versions = ((1, 1) if same else (0, 1) for same in unchanged)
    return torch.stack([score(*corner) for corner in product(*versions)]).unflatten(0, (2, 2, 2))


def shapley(value: Float[Tensor, "*player image"]) -> Float[Tensor, "image players"]:
    """Each player's Shapley value in the fall of `value`, for each image.

    Sums of whole numbers are divided last, so a player that changes nothing gets exactly zero.
    """
    players = value.ndim - 1
    others = [sum(chosen) for chosen in product((0, 1), repeat=players - 1)]
    orders = torch.tensor([factorial(n) * factorial(players - 1 - n) for n in others]).to(value)
    falls = [value.select(player, 0) - value.select(player, 1) for player in range(players)]
    return torch.stack([orders @ x.reshape(len(orders), -1) for x in falls], 1) / orders.sum()


@dataclass(frozen=True)
class Scores:
    """Each test example's scores. A leading axis of 2 is the earlier and the later checkpoint."""

    overall: Float[Tensor, "2 image"]
    """Among all the classes that the checkpoint chooses from."""
    within: Float[Tensor, "2 image"]
    """Among the task's own classes, as are the rest."""
    recovered: Float[Tensor, " image"]
    """The earlier readout's, on its activations as predicted from the later ones."""
    optimistic: Float[Tensor, " image"]
    """The same with a prediction that was fitted to these examples too."""
    coalition_scores: Float[Tensor, "2 2 2 image"] | None = None
    """As `coalitions` gives them."""

    @classmethod
    def joined(cls, batches: Sequence["Scores"]) -> "Scores":
        """The scores of consecutive batches, as one."""
        columns = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*(torch.cat(parts, -1) for parts in columns if parts[0] is not None))


def decompose(
    scores: Scores,
    seed: int = 0,
    groups: Int[Tensor, " image"] | None = None,
    total: Estimate | None = None,
) -> Account:
    """The account, with bootstrap intervals over the examples.

    A prediction fitted to few examples makes degradation look larger than it is. Its interval
    therefore reaches down to what the optimistic one shows, and that of misalignment and drift up.

    Examples of the same `groups` are resampled together. If they are a sample of a larger set,
    whose `total` loss is known, each cause is regressed on the loss and read off at that total.
    """
    overall, within = scores.overall.double(), scores.within.double()
    gap = within - overall
    values = {
        "lost": overall[0] - overall[1],
        "competition": gap[1] - gap[0],
        "misalignment": scores.recovered - within[1],
        "degradation": within[0] - scores.recovered,
    }
    if scores.coalition_scores is not None:
        values |= dict(zip(MISALIGNMENTS, shapley(scores.coalition_scores.double()).T, strict=True))
    slack = scores.optimistic - scores.recovered
    signs = {"degradation": -1, "misalignment": 1, "drift": 1}
    shifted = {name: x + signs.get(name, 0) * slack for name, x in values.items()}
    if total is None:
        plain, other = (estimates(x, seed, groups=groups) for x in (values, shifted))
    else:
        plain, other = (_at_total(x, total, seed, groups) for x in (values, shifted))
    return Account(
        **{
            name: Estimate(x.value, min(x.low, other[name].low), max(x.high, other[name].high))
            for name, x in plain.items()
        }
    )


def _at_total(
    values: Mapping[str, Tensor], total: Estimate, seed: int, groups: Tensor | None
) -> dict[str, Estimate]:
    """The regression estimator. The causes' slopes sum to one, so they still sum to the loss."""
    lost = values["lost"] - values["lost"].mean()
    spread = (lost @ lost).clamp_min(1e-300)
    slopes = {name: float(x @ lost / spread) for name, x in values.items()}
    moved = {name: x + slopes[name] * (total.value - values["lost"]) for name, x in values.items()}
    found = {}
    for name, x in estimates(moved, seed, groups=groups).items():
        inherited = slopes[name] * (total.high - total.low) / 2
        low, high = (hypot(end - x.value, inherited) for end in (x.low, x.high))
        found[name] = Estimate(x.value, x.value - low, x.value + high)
    return found | {"lost": total}


def estimates(
    values: Mapping[str, Float[Tensor, " image"]],
    seed: int = 0,
    draws: int = 1000,
    groups: Int[Tensor, " image"] | None = None,
) -> dict[str, Estimate]:
    """The mean of each quantity, with its 95% bootstrap interval. `groups` are resampled whole."""
    table = torch.stack(list(values.values()), 1).double().cpu()
    group = torch.arange(len(table)) if groups is None else groups.unique(return_inverse=True)[1]
    sums = table.new_zeros(int(group.max()) + 1, len(values)).index_add_(0, group, table)
    return dict(zip(values, ratio_estimates(sums, group.bincount(), seed, draws), strict=True))


def ratio_estimates(
    sums: Float[Tensor, "group quantity"],
    sizes: Int[Tensor, " group"],
    seed: int = 0,
    draws: int = 1000,
) -> list[Estimate]:
    """The same, from each group's sums and number of examples."""
    sums = sums.cpu()
    groups, weights, random = len(sums), sizes.to(sums), torch.Generator().manual_seed(seed)

    def resampled(count: int) -> Float[Tensor, "draw quantity"]:
        drawn = torch.randint(groups, (count, groups), generator=random)
        counts = sums.new_zeros(count, groups).scatter_add_(
            1, drawn, sums.new_ones(()).expand_as(drawn)
        )
        return counts @ sums / (counts @ weights)[:, None]

    at_once = max(2**20 // groups, 1)
    means = torch.cat([resampled(min(at_once, draws - done)) for done in range(0, draws, at_once)])
    ends = means.quantile(torch.tensor([0.025, 0.975]).to(means), 0)
    rows = torch.cat([sums.sum(0, keepdim=True) / weights.sum(), ends]).T.tolist()
    return [Estimate(*row) for row in rows]
