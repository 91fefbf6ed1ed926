"""One linear encoder with a ReLU that stands in for a whole pool."""

from collections.abc import Sequence
from itertools import cycle, islice

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from crosscoders.evaluation import correlations
from crosscoders.regression import least_squares

STEPS, WEIGHT_RATE, BIAS_RATE = 200, 0.03, 0.09
SAMPLE_BLOCKS = 16
"""How many blocks of rows set the first biases, and decide which latents are kept."""
DUPLICATE = 0.9
"""The correlation from which a latent only repeats another."""
FEWEST_FIRINGS = 5
NEGLIGIBLE = 0.02
"""The share of the mean latent's explained variance below which a latent explains nothing."""
GAUSSIAN = 30.0
"""The Jarque-Bera statistic below which a latent's input may be Gaussian. Each axis adds one,
since fits that search more axes find more skew by chance."""


def distil(
    rows: Float[Tensor, "row axis"], features: Sequence[Float[Tensor, "_ feature"]]
) -> tuple[Float[Tensor, "kept axis"], Float[Tensor, " kept"]]:
    """The weight and bias of latents that imitate the features, which have unit RMS and come as
    sparse blocks of the shuffled rows. Left out are latents that only cut the tail off a bell
    curve, that repeat another, or that explain next to nothing."""
    if not features[0].shape[1]:
        return rows[:0], rows.new_zeros(0)
    spread = rows.square().mean(0).sqrt()
    blocks = (rows / spread).split([len(block) for block in features])
    sample = torch.cat(blocks[:SAMPLE_BLOCKS])
    weight, bias = _first_weights(sample, torch.cat(list(features[:SAMPLE_BLOCKS])).to_dense())

    groups = [{"params": [weight], "lr": WEIGHT_RATE}, {"params": [bias], "lr": BIAS_RATE}]
    optimizer = torch.optim.Adam(groups, fused=True)
    steps = max(STEPS, len(blocks))
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for x, sparse in islice(cycle(zip(blocks, features, strict=True)), steps):
        pre, targets = torch.addmm(bias, x, weight), sparse.to_dense()
        # The gradient of the squared error, which also passes a shut ReLU for a large target.
        error = (pre - targets).mul_((pre > 0) | (targets > 1))
        weight.grad, bias.grad = x.T @ error, error.sum(0)
        optimizer.step()
        decay.step()

    pre = torch.addmm(bias, sample, weight)
    kept = _distinct(pre, axes=rows.shape[1])
    kept &= _explains_something(pre.relu_() * kept, sample * spread)
    return (weight.T / spread)[kept], bias[kept]


def _first_weights(
    x: Float[Tensor, "row axis"], targets: Float[Tensor, "row feature"]
) -> tuple[Float[Tensor, "axis feature"], Float[Tensor, " feature"]]:
    """Least squares on the whitened rows, cut to fire as often as each feature clearly does."""
    weight = x.T @ (targets - targets.mean(0)) / len(x)
    scores, firings = x @ weight, (targets > 0.5).sum(0).clamp(1, len(x) - 1)
    bias = -scores.topk(int(firings.max()) + 1, 0).values.gather(0, firings[None])[0]
    latents = scores.add_(bias).relu_()
    gain = (latents * targets).sum(0) / latents.square().sum(0).clamp_min(1e-12)
    return weight * gain, bias * gain


def _distinct(pre: Float[Tensor, "row feature"], axes: int) -> Bool[Tensor, " feature"]:
    """Gaussian data has no features, but fits still agree on the tails of its longest axes."""
    standard = (pre - pre.mean(0)) / pre.std(0, correction=0)
    skewness, kurtosis = standard.pow(3).mean(0), standard.pow(4).mean(0) - 3
    structured = len(pre) * (skewness**2 / 6 + kurtosis**2 / 24) > GAUSSIAN + axes
    kept = structured & ((pre > 0).sum(0) >= FEWEST_FIRINGS)
    latents = pre.relu() * kept
    return kept & ~(correlations(latents, latents).tril(-1) >= DUPLICATE).any(1)


def _explains_something(
    latents: Float[Tensor, "row feature"], rows: Float[Tensor, "row axis"]
) -> Bool[Tensor, " feature"]:
    """Fits with slots to spare agree on fragments of features, which add nothing to the whole."""
    directions, _ = least_squares([(latents, rows)])
    variances = latents.var(0) * directions.square().sum(1)
    return variances > NEGLIGIBLE * variances.sum() / (variances > 0).sum()
