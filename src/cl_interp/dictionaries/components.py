"""A crosscoder whose latents are the two signs of independent components."""

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.dictionaries.sample import NEARLY_ALL, Sample
from crosscoders import Crosscoder

FIRING = 0.44
"""The largest share of the old task's rows on which one sign of a component fires."""
MAX_AXES = 128


def rotation_of(sample: Sample, count: int) -> Float[Tensor, "axis axis"]:
    """From the leading `count` whitened coordinates to independent components."""
    # Each step is a few tiny operations and a test, which a GPU does no faster.
    rotation = skewed_rotation(sample.whitened(count).cpu(), sample.variances[:count].cpu())
    return rotation.to(sample.rows)


def component_crosscoder(sample: Sample, rotation: Float[Tensor, "axis axis"]) -> Crosscoder:
    """Two latents for each component, one on either side of the old task's middle values. The
    axes that the rotation does not reach are components as they are."""
    rank = max(sample.rank(NEARLY_ALL, MAX_AXES), len(rotation))
    whitened = sample.whitened(rank)
    components = torch.block_diag(rotation, torch.eye(rank - len(rotation)).to(rotation))
    signed = torch.cat([components, -components])
    values = (whitened[: len(sample.old)] @ signed.T).sort(0).values
    middle, high = (values[int(q * len(values))] for q in (0.5, 1 - FIRING))
    return sample.crosscoder(signed, -torch.maximum(high, middle + 0.1))


def skewed_rotation(
    whitened: Float[Tensor, "row axis"], variances: Float[Tensor, " axis"], steps: int = 200
) -> Float[Tensor, "axis axis"]:
    """The rotation that maximises Σ skewness² + Σ (log variance)², by fixed-point iteration.

    A feature is present or absent, so its values are skewed, and a third moment varies far less
    between samples than the fourth that ICA usually takes. Among directions with no skew, which
    ICA would mix at random, the second term prefers the principal axes.
    """
    lengths = whitened.norm(dim=1, keepdim=True)
    u = whitened * (lengths.quantile(0.99) / lengths.clamp_min(1e-12)).clamp(max=1)
    size = (variances / variances[-1]).log()
    size = size / size[0].clamp_min(1)
    rotation = torch.eye(len(variances)).to(u)
    for _ in range(steps):
        skew_pull, size_pull = (u @ rotation.T).square().T @ u / len(u), rotation * size
        ascent = sum(
            pull * (pull * rotation).sum(1, keepdim=True) for pull in (skew_pull, size_pull)
        )
        left, _, right = torch.linalg.svd(ascent + 0.05 * rotation)
        previous, rotation = rotation, left @ right
        if (previous * rotation).sum(1).abs().min() > 1 - 1e-5:
            break
    return rotation
