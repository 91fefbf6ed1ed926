"""The training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike

import torch
from torch import Tensor

from crosscoders.activations import Activations, checked
from crosscoders.config import Config, with_defaults
from crosscoders.errors import DataError
from crosscoders.model import Crosscoder


@dataclass(frozen=True)
class Report:
    """What a callback is told."""

    step: int
    metrics: dict[str, float]


@torch.enable_grad()
def train(
    activations: Activations,
    config: Config | None = None,
    *,
    start: Crosscoder | None = None,
    progress: bool = False,
    callback: Callable[[Report], object] | None = None,
    resume: str | PathLike[str] | None = None,
) -> Crosscoder:
    """Fit a crosscoder."""
    if resume is not None:
        raise NotImplementedError("Resuming is not built yet.")
    x = checked(activations if isinstance(activations, Tensor) else torch.cat(list(activations)))
    if len(x) < 2:
        raise DataError("Training needs at least 2 rows.")
    c = with_defaults(config or Config(), len(x), x.shape[2])
    latents, k = (len(start.bias) if start else c.latents), c.k
    random = torch.Generator().manual_seed(c.seed)
    mean = x.float().mean(0)
    scale = (x - mean).square().sum(2).mean(0).mul(x.shape[1]).sqrt().clamp_min(1e-12)[:, None]
    rows = ((x - mean) / scale).flatten(1)
    picks = rows[torch.randint(len(x), (2, latents), generator=random)]
    decoder = torch.nn.functional.normalize(picks[0] + 0.5 * picks[1])
    encoder, bias, offset = decoder / k, torch.zeros(latents), torch.zeros(rows.shape[1])
    if start:
        decoder = (start.directions / scale).flatten(1)
        length = decoder.norm(dim=1, keepdim=True).clamp_min(1e-12)
        decoder, encoder = decoder / length, (start.encoder * scale).flatten(1) * length
        bias = (start.bias + (start.encoder * mean).sum((1, 2))) * length[:, 0]
        offset = ((start.offset - mean) / scale).flatten()
    weights = [w.requires_grad_() for w in (encoder, bias, decoder, offset)]
    optimizer, steps = torch.optim.Adam(weights, fused=True), c.steps or 400
    for step in range(steps):
        rate = (c.learning_rate or 0.1) / rows.shape[1] ** 0.5
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
        batch = rows[torch.randint(len(x), (c.batch_size,), generator=random)]
        z = (batch @ encoder.T + bias).relu()
        if c.kind != "relu":
            z = z * (z >= z.detach().topk(k).values[:, -1:])
        error = (z @ decoder + offset - batch).square().sum(1).mean()
        l1 = c.l1 if c.l1 is not None else 0.1 if c.kind == "relu" else 0.0
        optimizer.zero_grad()
        (error / 2 + l1 * z.sum(1).mean()).backward()
        optimizer.step()
        decoder.data = torch.nn.functional.normalize(decoder.data)
    encoder = encoder.view(-1, *mean.shape) / scale
    return Crosscoder.from_tensors(
        encoder,
        bias - (encoder * mean).sum((1, 2)),
        decoder.view(-1, *mean.shape) * scale,
        offset.view(mean.shape) * scale + mean,
        "relu" if c.kind == "relu" else "topk",
        k,
    )


def train_many(
    activations: Sequence[Tensor],
    config: Config | Sequence[Config] | None = None,
    *,
    start: Sequence[Crosscoder | None] | None = None,
    progress: bool = False,
) -> list[Crosscoder]:
    """Fit one crosscoder for each tensor."""
    configs = config if isinstance(config, Sequence) else [config] * len(activations)
    starts = start or [None] * len(activations)
    return [train(x, c, start=s) for x, c, s in zip(activations, configs, starts, strict=True)]
