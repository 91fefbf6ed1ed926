"""Blame, by gradient × activation on the old task's training images."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.features.blame import class_readouts, likelihood_gradients, margin_gradients
from cl_interp.models.readouts import Head, Readout

VECTORS, IMAGES = 2**14, 2**9
"""The most training images: at a site of one vector, and at a site of several positions."""


@dataclass(frozen=True)
class Attribution:
    """A dictionary's features on the old task. The checkpoints are those of the pair's span.

    Where the site is bypassed, `readouts` and the blames are NaN.
    """

    mean: Float[Tensor, "position feature"]
    activation_means: Float[Tensor, "2 position width"]
    variance: Float[Tensor, " feature"]
    """Of the feature's part of the earlier checkpoint's activations."""
    readouts: Float[Tensor, "checkpoint feature width"]
    """The direction along which each checkpoint reads the feature."""
    blame: Float[Tensor, "checkpoint feature"]
    """The feature's part of the fall in mean margin."""
    blame_old: Float[Tensor, "checkpoint feature"]
    """The same among the earlier checkpoint's classes; the rest is lost to new ones."""
    supports: list[str]
    """The class that it supported most, where the head is linear; otherwise empty."""

    def most_blamed(self) -> Tensor:
        """The one ranking of features: by blame at the later checkpoint, or else by variance."""
        blame = self.variance if self.blame.isnan().any() else self.blame[-1]
        return blame.argsort(descending=True, stable=True)


@torch.no_grad()
def attribute(pair: Pair, dictionary: Dictionary) -> Attribution:
    """One pass over the training images."""
    info, targets = pair.site.info, pair.targets("train")
    zeros, features, span = dictionary.scale.new_zeros, len(dictionary), len(pair.span)
    z_sum, z_squares = zeros(2, info.positions, features)
    h_sum = zeros(2, info.positions, info.width)
    # The first axis of these is the competitors: all of the checkpoint's, or those of `before`.
    g_sum, zg_sum = zeros(2, span, info.positions, info.width), zeros(2, span, features, info.width)
    count, needed = 0, sorted({*pair.span, *dictionary.encoder.reads})
    for rows, h in pair.training_batches(_images(pair), needed):
        z, count = dictionary.encode(h), count + len(rows)
        z_sum += z.sum(0)
        z_squares += z.square().sum(0)
        h_sum += torch.stack([h[s].sum(0) for s in pair.ends])
        for_rows = pair.readouts_on("train", rows)
        for s, g in gradients(pair, for_rows, h, targets[rows], pair.choices(pair.before)).items():
            g_sum[:, s - pair.before] += g.sum(1)
            zg_sum[:, s - pair.before] += z.flatten(0, 1).T @ g.flatten(1, 2)

    mean, directions = z_sum / count, dictionary.directions[pair.before : pair.after + 1]
    weighted = zg_sum / count if pair.readouts else zg_sum.fill_(torch.nan)
    support = ((weighted - mean.T @ g_sum / count) * directions).sum(3)
    blame, blame_old = support[:, :1] - support
    spread = (z_squares / count - mean.square()).clamp_min(0).sum(0)
    variance = spread * directions[0].square().sum(1)
    readouts, supports = _class_readouts(pair, directions[0]) or (weighted[1], [])
    return Attribution(mean, h_sum / count, variance, readouts, blame, blame_old, supports)


def gradients(
    pair: Pair,
    readouts: Mapping[int, Readout],
    h: Mapping[int, Tensor],
    targets: Tensor,
    *further: Tensor,
) -> dict[int, Float[Tensor, "competitors image position width"]]:
    """The gradient of the margin at each checkpoint that has one of the `readouts`: against all
    its competitors, and then against each `further` set of them."""
    if pair.text and readouts:
        shared = likelihood_gradients(readouts, h, targets)
        return {s: g.expand(1 + len(further), *g.shape) for s, g in shared.items()}
    return {
        s: torch.stack(
            margin_gradients(pair.metric, readout, h[s], targets, pair.choices(s), *further)
        )
        for s, readout in readouts.items()
    }


@torch.no_grad()
def predicted_mean(
    pair: Pair, dictionary: Dictionary, checkpoint: int
) -> Float[Tensor, "position feature"]:
    """The mean, on the same training images, of the latents as one checkpoint predicts them."""
    total, count = torch.zeros(()), 0
    for rows, h in pair.training_batches(_images(pair), [checkpoint]):
        total = total + dictionary.predict(h[checkpoint], checkpoint).sum(0)
        count += len(rows)
    return total / count


def _images(pair: Pair) -> int:
    return VECTORS if pair.site.info.positions == 1 else IMAGES


def _class_readouts(
    pair: Pair, directions: Float[Tensor, "feature width"]
) -> tuple[Float[Tensor, "checkpoint feature width"], list[str]] | None:
    """Under linear heads, each checkpoint's readout of the class that each feature supported most,
    and that class's name."""
    heads = [x for x in pair.readouts.values() if isinstance(x, Head) and not x.cosine]
    if len(heads) < len(pair.span) or pair.text:
        return None
    layout = pair.store.layout
    choices = layout.choices(pair.task, pair.before)
    own = torch.isin(choices, layout.columns(pair.task))
    rows = torch.stack([class_readouts(head.weight, choices)[own] for head in heads]).to(directions)
    best = (directions @ rows[0].T).argmax(1)
    names = [layout.name(output, pair.task) for output in choices[own].tolist()]
    return rows[:, best], [names[i] for i in best.tolist()]
