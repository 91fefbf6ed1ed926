"""The causal test of blame: give features their old directions back, and see what returns.

A feature's value is predicted from the checkpoint that is edited, alone. The dictionary's encoder
also reads the other checkpoint, and would copy its answer across.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.attribution.blame import Attribution, predicted_mean
from cl_interp.data.sampling import shuffled
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.features.blame import SHOWN
from cl_interp.models.readouts import Readout

ORDERS = ("blame", "variance", "random", "shuffled")
"""Blame and its controls. "shuffled" gives the most blamed features to the wrong images."""
RANDOM_DRAWS = 10
TOKENS = 2**12
"""The most test tokens on which a language model is edited."""


@dataclass(frozen=True)
class Intervention:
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
    """What to add to each feature's direction at `edited` to give it the one at `source`, in
    the units that they share."""
    scale = pair.coordinates[edited].scale / pair.coordinates[source].scale
    change = scale * dictionary.directions[source] - dictionary.directions[edited]
    change[:, min(map(pair.shared_units, (edited, source))) :] = 0
    return change


@torch.no_grad()
def restore(
    pair: Pair,
    dictionary: Dictionary,
    attribution: Attribution,
    latents: Float[Tensor, "image feature"],
) -> Restoration:
    """Try every edit on the test images, whose sparse `latents` tell where each feature fires."""
    interventions, targets = list(_interventions(pair, attribution)), pair.targets("test")
    blamed = attribution.most_blamed()[:SHOWN]
    ends = {"restore": (pair.after, pair.before), "damage": (pair.before, pair.after)}
    changes = {kind: direction_changes(pair, dictionary, *x) for kind, x in ends.items()}
    means = {s: predicted_mean(pair, dictionary, s) for s in pair.ends}
    totals = targets.new_zeros(len(interventions), 2, dtype=torch.float64)
    margins, scores = list[Tensor](), list[Tensor]()
    tested = torch.arange(len(targets))
    if pair.text:
        tested = pair.site.in_random_order(pair.task, "test", tested)[:TOKENS].sort().values
    for rows, h in pair.site.whole(pair.task, "test", tested, pair.ends):
        z = {s: dictionary.predict(h[s], s) - means[s] for s in pair.ends}
        logits = partial(_edited, pair, pair.readouts_on("test", rows), h, z, changes)
        for number, edit in enumerate(interventions):
            totals[number] += pair.scores(logits(edit), targets[rows], ends[edit.kind][0]).sum(1)
        singly = (
            logits(Intervention("restore", "blame", x)) for x in (blamed[:0], *blamed[:, None])
        )
        measures = pair.metric.margin, pair.metric.score
        found = [[measure(x, targets[rows], pair.own) for measure in measures] for x in singly]
        for kept, columns in zip((margins, scores), zip(*found, strict=True), strict=True):
            kept.append(torch.stack(columns, 1))

    offsets = {kind: pair.sampling_offset(edited, tested) for kind, (edited, _) in ends.items()}
    totals = totals / len(tested) + totals.new_tensor([[offsets[x.kind]] for x in interventions])
    fires = latents.index_select(1, blamed).to_dense()[tested] > attribution.mean.mean(0)[blamed]
    specificity = _specificity(blamed, torch.cat(margins), torch.cat(scores), fires)
    return Restoration(_curves(interventions, totals), specificity)


def _edited(
    pair: Pair,
    readouts: Mapping[int, Readout],
    h: Mapping[int, Tensor],
    z: Mapping[int, Tensor],
    changes: Mapping[str, Tensor],
    edit: Intervention,
) -> Float[Tensor, "image output"]:
    s = pair.after if edit.kind == "restore" else pair.before
    values = z[s][..., edit.features]
    if edit.order == "shuffled":
        values = values[shuffled(len(values), pair.store.seed)]
    return readouts[s](h[s] + values @ changes[edit.kind][edit.features])


def _interventions(pair: Pair, attribution: Attribution) -> Iterator[Intervention]:
    """At an inner site each edit costs a pass through the network, and in a language model as
    much, so there are fewer."""
    inner = pair.site.info.positions > 1 or pair.text is not None
    counts = (3, SHOWN) if inner else (1, 2, 3, 5, SHOWN, 20, 50, 100)
    blamed, live = attribution.most_blamed(), attribution.variance.nonzero()[:, 0]
    orders = [
        ("blame", blamed),
        ("variance", attribution.variance.argsort(descending=True, stable=True)),
        ("shuffled", blamed),
    ]
    for draw in range(1 if inner else RANDOM_DRAWS):
        orders.append(("random", live[shuffled(len(live), pair.store.seed + draw)]))
    for kind in ("restore", "damage"):
        yield Intervention(kind, "none", blamed[:0])
        for count in sorted({min(count, len(live)) for count in counts} - {0}):
            yield from (Intervention(kind, name, order[:count]) for name, order in orders)


def _curves(interventions: list[Intervention], accuracies: Float[Tensor, "edit 2"]) -> pd.DataFrame:
    """Accuracy against the number of features edited; the random control is a mean over draws."""
    rows = [
        (edit.kind, order, len(edit.features), *scores)
        for edit, scores in zip(interventions, accuracies.tolist(), strict=True)
        for order in (ORDERS if edit.order == "none" else [edit.order])
    ]
    table = pd.DataFrame(rows, columns=["edit", "order", "features", "accuracy", "task_accuracy"])
    return table.groupby(["edit", "order", "features"], as_index=False).mean()


def _specificity(features: Tensor, margins: Tensor, scores: Tensor, fires: Tensor) -> pd.DataFrame:
    """The gain from restoring each feature alone, where it fires and elsewhere. The first column
    of `margins` and of `scores` is that of the untouched checkpoint."""
    gains = {
        "margin": (margins[:, 1:] - margins[:, :1]).double(),
        "accuracy": (scores[:, 1:] - scores[:, :1]).double(),
    }
    table = {"feature": features, "images": fires.sum(0)}
    for name, gain in gains.items():
        for place, mask in (("firing", fires), ("elsewhere", ~fires)):
            table[f"{name}_gain_{place}"] = (gain * mask).sum(0) / mask.sum(0)
    return pd.DataFrame({name: column.cpu().numpy() for name, column in table.items()})
