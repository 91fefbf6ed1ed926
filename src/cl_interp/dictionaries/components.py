"""A crosscoder whose latents are the two signs of independent components."""

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.dictionaries.sample import MAX_AXES, NEARLY_ALL, Sample
from cl_interp.features.geometry import unit
from crosscoders import Crosscoder

FIRING = 0.43
"""The largest share of the old task's rows on which a feature fires."""
MAX_ROTATED = 48
FAINT = 0.05
"""Axes with well under this share of the variance count as faint."""
STRONGEST, ONE_SIDED = 16, 1.5
"""What a sample pins down: this many components of most variance, and any with this skewness."""


def component_crosscoder(sample: Sample, damped: bool) -> tuple[Crosscoder, int]:
    """Two latents for each component, one on either side of the old task's middle values; and how
    many of the latents, which come first, are features.

    With `damped`, faint axes are whitened less, so that their noise cannot steer the rotation. A
    hard cut would not do: two runs that cut at different axes find different components. The faint
    components are then mere background, which each fit divides in a way of its own.
    """
    rank = sample.rank(NEARLY_ALL, MAX_AXES)
    whitened, variances = sample.whitened(rank), sample.variances[:rank].cpu()
    # Each step of the search is a few tiny operations and a test, which a GPU does no faster.
    ratio = variances[:MAX_ROTATED] / FAINT
    gain = (ratio / (1 + ratio)).sqrt() if damped else torch.ones_like(ratio)
    rotation = skewed_rotation(whitened[:, :MAX_ROTATED].cpu() * gain, ratio.log1p())
    components = torch.block_diag(unit(rotation * gain), torch.eye(rank - len(ratio)))
    values = components.to(whitened) @ whitened.T

    order = (variances @ torch.linalg.inv(components).square()).argsort(descending=True)
    skewed = values.clamp(-6, 6).pow(3).mean(1).abs().cpu() > ONE_SIDED
    named = skewed[order] | (torch.arange(rank) < (STRONGEST if damped else rank))
    order, features = torch.cat([order[named], order[~named]]), 2 * int(named.sum())

    signed, old = (_both_signs(x[order]) for x in (components, values[:, : sample.old]))
    cuts = old.median(1).values
    high = old[:features].kthvalue(int((1 - FIRING) * old.shape[1]) + 1).values
    cuts[:features] = torch.maximum(high, cuts[:features] + 0.1)
    return sample.crosscoder(signed, -cuts), features


def _both_signs(rows: Float[Tensor, "component value"]) -> Float[Tensor, "latent value"]:
    return torch.stack([rows, -rows], 1).flatten(0, 1)


def skewed_rotation(
    rows: Float[Tensor, "row axis"], sizes: Float[Tensor, " axis"], steps: int = 200
) -> Float[Tensor, "axis axis"]:
    """The rotation that maximises Σ (third moment)² + 0.1 Σ (size)², by fixed-point iteration.

    A feature is present or absent, so its values are skewed, and a third moment varies far less
    between samples than the fourth that ICA usually takes. Among directions with no skew, which
    ICA would mix at random, the second term prefers the axes, whose sizes differ.
    """
    lengths = rows.norm(dim=1, keepdim=True)
    x = rows * (lengths.quantile(0.99) / lengths.clamp_min(1e-12)).clamp(max=1)
    moments = torch.cat([(x * column[:, None]).T @ x for column in x.T]) / len(x)
    sizes, rotation = sizes / sizes.max().clamp_min(1), torch.eye(len(sizes))
    for _ in range(steps):
        pulls = (rotation[:, :, None] * rotation[:, None]).flatten(1) @ moments, rotation * sizes
        skew, size = (pull * (pull * rotation).sum(1, keepdim=True) for pull in pulls)
        ascent = skew + 0.1 * size
        damping = 0.05 * ascent.norm(dim=1, keepdim=True) * rotation
        left, _, right = torch.linalg.svd((ascent + damping).double())
        previous, rotation = rotation, (left @ right).float()
        if (previous * rotation).sum(1).abs().min() > 1 - 1e-5:
            break
    return rotation
