"""Many independent fits, pooled into one crosscoder of the features that they agree on.

A single fit tiles dense parts of the data in a way of its own, and another seed tiles them
differently. What most fits find is in the data.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders.activations import Activations
from crosscoders.config import Config
from crosscoders.errors import ConfigError, DataError
from crosscoders.fit import training_device
from crosscoders.model import Crosscoder
from crosscoders.pooling.agreement import consensus, fit_agreement
from crosscoders.pooling.axes import principal_projection
from crosscoders.pooling.denoising import axis_gains, neighbour_means
from crosscoders.pooling.distillation import distil
from crosscoders.regression import refit
from crosscoders.training import plain_torch, train_many

FITS, K = 8, 6
SAMPLE = 0.8
"""The share of the rows that each fit is trained on."""
FEWEST_ROWS = 16


@plain_torch()
def pool(
    activations: Activations, config: Config | None = None, *, fits: int = FITS
) -> Crosscoder | None:
    """The features that at least half of `fits` independent fits find, or None if there are none.

    The result is a "relu" crosscoder with least-squares directions.

    Args:
        activations: A (samples, checkpoints, width) tensor, or a sequence of such batches, which
            is read several times and need not fit in memory.
        config: The settings of each fit. Each has a seed, a start and a sample of its own.
        fits: How many fits to pool.
    """
    if not isinstance(fits, int) or fits < 1:
        raise ConfigError(f"`fits` must be a whole number, 1 or more, not {fits!r}.")
    if not isinstance(activations, Tensor | Sequence):
        raise DataError(
            "`pool` reads its activations several times, so it needs a tensor or a list of "
            f"batches, not a {type(activations).__name__}."
        )
    batches = [activations] if isinstance(activations, Tensor) else activations
    config = config or Config()
    random = torch.Generator().manual_seed(config.seed)
    projection, rows = principal_projection(batches, training_device(config), random)
    if len(rows) < FEWEST_ROWS or not rows.shape[1]:
        return None
    config = _with_sizes(config, *rows.shape)

    # Two trial fits show how much of the rows is noise.
    first, second = _independent_fits(rows, config, 2, random)
    agreed, gains = fit_agreement(first, second, rows), axis_gains(rows, first)
    rows = rows * gains
    denoised = neighbour_means(rows, agreed)

    order = torch.randperm(len(rows), generator=random).to(rows.device)
    features = consensus(_independent_fits(denoised, config, fits, random), denoised[order])
    weight, bias = distil(rows[order], features)
    if not len(bias):
        return None
    return refit(projection.crosscoder(weight * gains, bias), batches).to(batches[0].device)


def _with_sizes(config: Config, rows: int, axes: int) -> Config:
    """`config` with its defaults filled in. A larger sample pins down more and rarer features."""
    latents = min(round(2 * math.sqrt(rows)), 4 * axes, rows // 8)
    latents = config.latents or max(latents, config.k or 1)
    return replace(
        config,
        latents=latents,
        k=config.k or min(K, max(latents // 4, 1), axes),
        steps=config.steps or max(2 * latents, 100),
        init=config.init or "rows",  # A start from the axes would be the same for every seed.
    )


def _independent_fits(
    rows: Float[Tensor, "row axis"], config: Config, count: int, random: torch.Generator
) -> list[Crosscoder]:
    size = math.ceil(SAMPLE * len(rows))
    samples = [rows[torch.randperm(len(rows), generator=random)[:size], None] for _ in range(count)]
    seeds = torch.randint(2**62, (count,), generator=random).tolist()
    return train_many(samples, [replace(config, seed=seed) for seed in seeds])
