"""Which dictionary to use: the finest one on which two fits, on disjoint images, agree.

Truly sparse features are found by a TopK crosscoder, even in superposition. A real task's
activations mostly fill a few dimensions densely, which TopK tiles differently in each fit; there
the two signs of a few independent components are what comes back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

import crosscoders
from cl_interp.dictionaries.components import Axes, principal_axes, skewed_rotation
from cl_interp.features.stability import match
from crosscoders import Crosscoder

AGREEMENT = 0.9
"""A design is trusted if features with this stability hold this share of the variance."""
LEADING, NEARLY_ALL = 0.9, 0.995
"""Shares of the variance: the part that is rotated by default, and the part that is kept."""
FIRING = 0.44
"""The largest share of the old task's rows on which one sign of a component fires."""
MAX_COMPONENTS, MAX_AXES = 64, 192


@dataclass(frozen=True)
class Sample:
    """One fit's rows, centred: the old task's, and the later tasks'."""

    old: Float[Tensor, "row 2 width"]
    later: Float[Tensor, "later 2 width"]

    @cached_property
    def rows(self) -> Float[Tensor, "all 2 width"]:
        """Both, in that order."""
        return torch.cat([self.old, self.later])

    @cached_property
    def axes(self) -> Axes:
        """The principal axes of both."""
        return principal_axes(self.rows)

    def rank(self, share: float, most: int) -> int:
        """How many axes hold this share of the variance, as far as the rows can tell them apart."""
        return min(self.axes.rank(share), most, max(len(self.rows) // 8, 1))


def fit_crosscoders(samples: Sequence[Sample], seed: int, latents: int | None) -> list[Crosscoder]:
    """A crosscoder for each sample, all of one design. With `latents` given, that is TopK."""
    rank = max(sample.axes.rank(NEARLY_ALL) for sample in samples)
    if latents or rank <= MAX_AXES:
        coders = sparse_crosscoders(samples, seed, latents)
        if latents or agreement(coders, samples) >= AGREEMENT:
            return coders
    if rank <= MAX_COMPONENTS:
        coders = [component_crosscoder(sample, NEARLY_ALL) for sample in samples]
        if agreement(coders, samples) >= AGREEMENT:
            return coders
    return [component_crosscoder(sample, LEADING) for sample in samples]


def agreement(coders: Sequence[Crosscoder], samples: Sequence[Sample]) -> float:
    """The share of the variance that the first fit explains with features that the second has too,
    on the second's rows."""
    rows = samples[1].rows
    ours, theirs = (coder.encode(rows) for coder in coders[:2])
    energy = ours.var(0) * coders[0].directions.square().sum((1, 2))
    agreed = energy[match(ours, theirs).stability > AGREEMENT].sum() / energy.sum()
    return float(agreed * (1 - crosscoders.evaluate(coders[0], rows).fvu.nanmean()))


def sparse_crosscoders(
    samples: Sequence[Sample], seed: int, latents: int | None
) -> list[Crosscoder]:
    """TopK crosscoders, trained on the principal axes' coordinates, which is cheaper."""
    ranks = [sample.rank(0.9999, MAX_AXES if latents is None else 2**20) for sample in samples]
    scores = [sample.axes.scores(sample.rows, max(ranks))[:, None] for sample in samples]
    size = latents or max(min(6 * samples[0].axes.rank(NEARLY_ALL), len(scores[0]) // 16, 512), 4)
    config = crosscoders.Config(latents=size, max_steps=2000, device=str(scores[0].device))
    configs = [replace(config, seed=len(samples) * seed + fit) for fit in range(len(samples))]
    coders = crosscoders.train_many(scores, configs, progress=False)
    return [
        _on_activations(sample, coder.encoder[:, 0], coder.bias, coder.kind, coder.k)
        for sample, coder in zip(samples, coders, strict=True)
    ]


def component_crosscoder(sample: Sample, share: float) -> Crosscoder:
    """Two latents for each component, one on either side of the old task's middle values. The axes
    that hold `share` of the variance are rotated to independent components; the rest stay."""
    rank, rotated = sample.rank(NEARLY_ALL, MAX_AXES), sample.rank(share, MAX_COMPONENTS)
    variances = sample.axes.variances[:rank]
    whitened = sample.axes.scores(sample.rows, rank) / variances.sqrt()
    rotation = skewed_rotation(whitened[:, :rotated], variances[:rotated])
    components = torch.block_diag(rotation, torch.eye(rank - rotated).to(rotation))
    signed = torch.cat([components, -components])
    values = (whitened[: len(sample.old)] @ signed.T).sort(0).values
    middle, high = (values[int(q * len(values))] for q in (0.5, 1 - FIRING))
    return _on_activations(sample, signed / variances.sqrt(), -torch.maximum(high, middle + 0.1))


def _on_activations(
    sample: Sample,
    encoder: Float[Tensor, "latent axis"],
    bias: Tensor,
    kind: str = "relu",
    k: int | None = None,
) -> Crosscoder:
    """The crosscoder with this encoder of principal coordinates, and least-squares directions."""
    encoder = encoder.to(sample.rows) @ sample.axes.readers[: encoder.shape[1]]
    bias, shape = bias.to(encoder) - encoder @ sample.axes.mean, sample.rows.shape[1:]
    encoder = encoder.unflatten(1, shape)
    coder = Crosscoder.from_tensors(encoder, bias, encoder, sample.rows[0], kind, k)
    return crosscoders.refit(coder, sample.rows)
