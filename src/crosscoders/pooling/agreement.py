"""Matching the latents of independent fits by the rows on which they fire."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize, pad

from crosscoders.evaluation import correlations
from crosscoders.model import Crosscoder

AGREE = 0.6
"""The correlation from which two fits' latents are one feature."""
SPLIT = 0.9
"""The cosine from which two latents of one fit are one feature, split in two."""
MATCHING_ROWS, BLOCK_ROWS = 2**13, 2**10


class _Merged:
    """A fit in which each latent is added to the first that has the same direction."""

    def __init__(self, fit: Crosscoder) -> None:
        directions = normalize(fit.directions.flatten(1))
        self.fit, self.first = fit, (directions @ directions.T >= SPLIT).byte().argmax(1)

    def __call__(self, rows: Float[Tensor, "row axis"]) -> Float[Tensor, "row latent"]:
        latents = self.fit.encode(rows[:, None])
        return torch.zeros_like(latents).scatter_add_(1, self.first.expand_as(latents), latents)


def fit_agreement(first: Crosscoder, second: Crosscoder, rows: Float[Tensor, "row axis"]) -> float:
    """How well `second` has the latents of `first`: the mean of their best correlations, weighted
    by the variance that each explains."""
    sample = rows[:: math.ceil(len(rows) / MATCHING_ROWS)]
    ours, theirs = _Merged(first)(sample), _Merged(second)(sample)
    weight = ours.var(0) * first.directions.square().sum((1, 2))
    return float(correlations(ours, theirs).amax(1) @ weight / weight.sum().clamp_min(1e-30))


def consensus(
    fits: Sequence[Crosscoder], rows: Float[Tensor, "row axis"]
) -> list[Float[Tensor, "_ feature"]]:
    """The values of the features that at least half of the fits have, on consecutive blocks of the
    shuffled `rows`, as sparse tensors.

    A feature is the median of its latents, one from a fit, each scaled to unit RMS.
    """
    encoders = [_Merged(fit) for fit in fits]
    samples = [encode(rows[:MATCHING_ROWS]).to_sparse() for encode in encoders]
    rms = torch.cat([sample.to_dense().square().mean(0).sqrt() for sample in samples])
    members = _groups(*_best_matches(samples)).to(rows.device)

    def values(block: Tensor) -> Tensor:
        scaled = torch.cat([encode(block) for encode in encoders], 1).div_(rms)
        # A fit that lacks the feature has the member -1, which picks this column of NaN.
        return pad(scaled, (0, 1), value=torch.nan)[:, members].nanmedian(2).values.to_sparse()

    return [values(block) for block in rows.split(BLOCK_ROWS)]


def _best_matches(
    samples: Sequence[Float[Tensor, "row latent"]],
) -> tuple[Float[Tensor, "all fit"], Int[Tensor, "all fit"]]:
    """For every latent, its best correlation with a latent of each fit, and which that is. Latents
    are numbered through all fits."""
    fits, size = len(samples), samples[0].shape[1]
    best = torch.zeros(fits, size, fits)
    partner = torch.zeros(fits, size, fits, dtype=torch.long)
    for i, sample in enumerate(samples):
        best[i, :, i], partner[i, :, i] = sample.to_dense().var(0) > 0, torch.arange(size)
    for i, j in combinations(range(fits), 2):
        matrix = correlations(samples[i], samples[j])
        best[i, :, j], partner[i, :, j] = matrix.max(1)
        best[j, :, i], partner[j, :, i] = matrix.max(0)
    return best.flatten(0, 1), (partner + size * torch.arange(fits)).flatten(0, 1)


def _groups(
    best: Float[Tensor, "all fit"], partner: Int[Tensor, "all fit"]
) -> Int[Tensor, "feature fit"]:
    """Each feature's latent in each fit, or -1. The latents that are matched best choose first,
    and each takes those of its matches that are still free."""
    fits, agree = best.shape[1], best >= AGREE
    quorum = max(fits / 2, min(fits, 2))
    free, groups = torch.ones(len(best), dtype=torch.bool), [partner[:0]]
    for leader in (best * agree).sum(1).argsort(descending=True, stable=True).tolist():
        joins = agree[leader] & free[partner[leader]]
        if free[leader] and joins.sum() >= quorum:
            groups.append(partner[leader].where(joins, -1)[None])
            free[partner[leader, joins]] = False
    return torch.cat(groups)
