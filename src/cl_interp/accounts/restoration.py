"""The causal test of blame: give features their old directions back, and see what returns.

A feature's value is predicted from the checkpoint that is edited, alone. The dictionary's encoder
also reads the other checkpoint, and would copy its answer across.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.accounts.attribution import Attribution, predicted_mean
from cl_interp.accounts.pair import Pair, is_right
from cl_interp.data.sampling import shuffled
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.features.blame import margin

SHOWN = 10
"""How many of the most blamed features the report shows, and restores one at a time."""
ORDERS = ("blame", "variance", "random", "shuffled")
"""Blame and its controls. "shuffled" gives the most blamed features to the wrong images."""
RANDOM_DRAWS = 10


@dataclass(frozen=True)
class Edit:
    """Restore some features in the later checkpoint, or "damage" them in the earlier one."""

    kind: str
    order: str
    features: Int[Tensor, " chosen"]


@dataclass(frozen=True)
class Restoration:
    """The tables `restoration` and `specificity`."""

    curves: pd.DataFrame
    specificity: pd.DataFrame


def direction_changes(
    pair: Pair, dictionary: Dictionary, edited: int, source: int
) -> Float[Tensor, "feature width"]:
    """What to add to each feature's direction at `edited` to give it the one at `source`."""
    scale = pair.coordinates[edited].scale / pair.coordinates[source].scale
    return scale * dictionary.directions[source] - dictionary.directions[edited]


@torch.no_grad()
def restore(
    pair: Pair,
    dictionary: Dictionary,
    attribution: Attribution,
    latents: Float[Tensor, "image feature"],
) -> Restoration:
    """Try every edit on the test images, whose sparse `latents` tell where each feature fires."""
    edits, targets = list(_edits(pair, attribution)), pair.targets("test")
    blamed = attribution.most_blamed()[:SHOWN]
    ends = {"restore": (pair.after, pair.before), "damage": (pair.before, pair.after)}
    changes = {kind: direction_changes(pair, dictionary, *x) for kind, x in ends.items()}
    means = {s: predicted_mean(pair, dictionary, s) for s in pair.ends}
    right, margins = targets.new_zeros(len(edits), 2, dtype=torch.float64), []
    for rows, h in pair.test_batches(pair.ends):
        z = {s: dictionary.predict(h[s], s) - means[s] for s in pair.ends}
        others = shuffled(len(rows), pair.context.seed).to(targets.device)

        def logits(edit: Edit, h: dict = h, z: dict = z, others: Tensor = others) -> Tensor:
            s = ends[edit.kind][0]
            values = z[s][..., edit.features]
            values = values[others] if edit.order == "shuffled" else values
            return pair.readouts[s](h[s] + values @ changes[edit.kind][edit.features])

        for number, edit in enumerate(edits):
            edited, among = logits(edit), (pair.choices(ends[edit.kind][0]), pair.own)
            right[number] += torch.stack([is_right(edited, targets[rows], x).sum() for x in among])
        singly = (Edit("restore", "blame", x) for x in (blamed[:0], *blamed[:, None]))
        margins.append(torch.stack([margin(logits(x), targets[rows], pair.own) for x in singly], 1))

    fires = latents.index_select(1, blamed).to_dense() > attribution.mean.mean(0)[blamed]
    specificity = _specificity(blamed, torch.cat(margins), fires)
    return Restoration(_curves(edits, right / len(targets)), specificity)


def _edits(pair: Pair, attribution: Attribution) -> Iterator[Edit]:
    """At an inner site each edit costs a pass through the network, so there are fewer."""
    inner = pair.site.info.positions > 1
    counts = (3, SHOWN) if inner else (1, 2, 3, 5, SHOWN, 20, 50, 100)
    blamed, live = attribution.most_blamed(), attribution.variance.nonzero()[:, 0]
    orders = [
        ("blame", blamed),
        ("variance", attribution.variance.argsort(descending=True, stable=True)),
        ("shuffled", blamed),
    ]
    for draw in range(1 if inner else RANDOM_DRAWS):
        orders.append(("random", live[shuffled(len(live), pair.context.seed + draw)]))
    for kind in ("restore", "damage"):
        yield Edit(kind, "none", blamed[:0])
        for count in sorted({min(count, len(live)) for count in counts} - {0}):
            yield from (Edit(kind, name, order[:count]) for name, order in orders)


def _curves(edits: list[Edit], accuracies: Float[Tensor, "edit 2"]) -> pd.DataFrame:
    """Accuracy against the number of features edited; the random control is a mean over draws."""
    rows = [
        (edit.kind, order, len(edit.features), *scores)
        for edit, scores in zip(edits, accuracies.tolist(), strict=True)
        for order in (ORDERS if edit.order == "none" else [edit.order])
    ]
    table = pd.DataFrame(rows, columns=["edit", "order", "features", "accuracy", "task_accuracy"])
    return table.groupby(["edit", "order", "features"], as_index=False).mean()


def _specificity(features: Tensor, margins: Tensor, fires: Tensor) -> pd.DataFrame:
    """The gain from restoring each feature alone, where it fires and elsewhere. The first column
    of `margins` is that of the untouched checkpoint."""
    gains = {
        "margin": (margins[:, 1:] - margins[:, :1]).double(),
        "accuracy": (margins[:, 1:] > 0).double() - (margins[:, :1] > 0).double(),
    }
    table = {"feature": features, "images": fires.sum(0)}
    for name, gain in gains.items():
        for place, mask in (("firing", fires), ("elsewhere", ~fires)):
            table[f"{name}_gain_{place}"] = (gain * mask).sum(0) / mask.sum(0)
    return pd.DataFrame({name: column.cpu().numpy() for name, column in table.items()})
