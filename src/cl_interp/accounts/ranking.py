"""What is measured on training images: each feature's mean, readout and blame."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.pair import Pair
from cl_interp.features.blame import class_readouts, margin_gradients
from cl_interp.models.readouts import Head, Readout

_IMAGES = {"vector": 2**14, "inner": 2**9}


@dataclass(frozen=True)
class Ranking:
    """One dictionary's features on the old task, at the checkpoints that it has directions for."""

    mean: Float[Tensor, "position feature"]
    variance: Float[Tensor, " feature"]
    """Of the feature's part of the earlier checkpoint's activations."""
    readouts: Float[Tensor, "checkpoint feature width"]
    blame: Float[Tensor, "checkpoint feature"]
    """Its part of the fall in mean margin."""
    blame_old: Float[Tensor, "checkpoint feature"]
    """The same among the earlier checkpoint's classes; the rest is lost to new ones."""
    blame_own: Float[Tensor, "checkpoint feature"]
    """The part that is due to its own change, and which restoring it can therefore win back."""
    supports: list[str]
    """The class that it supported most, where the head is linear."""

    def first(self, count: int) -> "Ranking":
        """That of the first features alone."""
        names = ("mean", "readouts", "blame", "blame_old", "blame_own")
        cut = {name: getattr(self, name)[:, :count] for name in names}
        return Ranking(**cut, variance=self.variance[:count], supports=self.supports[:count])


def rank(pair: Pair, fits: Sequence[Dictionary], readouts: dict[int, Readout]) -> list[Ranking]:
    """One pass over training images for all fits. With no `readouts`, blame is undefined."""
    context, layout = pair.context, pair.context.layout
    most = _IMAGES["vector" if pair.info.positions == 1 else "inner"]
    images = pair.select([pair.task], "train", most * pair.stored_count)[pair.task]
    targets = context.rows(pair.task, "train").targets.to(context.device)
    choices = {s: layout.choices(pair.task, s).to(context.device) for s in pair.span}
    spans = [pair.span if len(fit.directions) == len(pair.span) else pair.ends for fit in fits]
    sums: list[dict[Any, Any]] = [defaultdict(float) for _ in fits]
    for rows, h in pair.whole("train", images, pair.span):
        latents = [fit.encode(h[pair.before], h[pair.after]) for fit in fits]
        for z, total in zip(latents, sums, strict=True):
            total["z"] += z.sum(0)
            total["z²"] += z.square().sum(0)
        for s, readout in readouts.items():
            g, g_old = margin_gradients(
                readout, h[s], targets[rows], choices[s], choices[pair.before]
            )
            for span, z, total in zip(spans, latents, sums, strict=True):
                if s in span:
                    # Σ z g gives both the weighted readout and, with φ, the summed support.
                    total["zg", s] += (zg := z.flatten(0, 1).T @ g.flatten(0, 1))
                    total["zg old", s] += (
                        zg if g_old is g else z.flatten(0, 1).T @ g_old.flatten(0, 1)
                    )
    return [
        _ranking(pair, fit, span, {name: x / len(images) for name, x in total.items()}, readouts)
        for fit, span, total in zip(fits, spans, sums, strict=True)
    ]


def _ranking(
    pair: Pair, fit: Dictionary, span: Sequence[int], means: dict, readouts: dict[int, Readout]
) -> Ranking:
    undefined = torch.full_like(fit.directions[0], torch.nan)
    pull, pull_old = (
        torch.stack([means.get((name, s), undefined) for s in span]) for name in ("zg", "zg old")
    )
    blame, blame_old = ((x * fit.directions).sum(2) for x in (pull, pull_old))
    blame_own = (pull * (fit.directions[0] - fit.directions)).sum(2)
    spread = (means["z²"] - means["z"].square()).clamp_min(0).sum(0)
    heads: list[Any] = [readouts.get(s) for s in span]
    supports, choices = [], pair.context.layout.choices(pair.task, pair.before)
    if all(isinstance(head, Head) and not head.cosine for head in heads):
        own = torch.isin(choices, pair.context.layout.columns(pair.task))
        rows = torch.stack([class_readouts(head.weight, choices)[own] for head in heads]).to(pull)
        best = (fit.directions[0] @ rows[0].T).argmax(1)
        names = [pair.context.layout.name(output, pair.task) for output in choices[own].tolist()]
        pull_old, supports = rows[:, best], [names[i] for i in best.tolist()]
    variance = spread * fit.directions[0].square().sum(1)
    blames = blame[0] - blame, blame_old[0] - blame_old, blame_own
    return Ranking(means["z"], variance, pull_old, *blames, supports)
