"""The first weights, taken from the data.

Rows of the data are a good start where it is sparse in many dimensions. Where it has few
dimensions, overlapping directions interfere in a linear encoder, and an orthogonal basis does far
better than anything that training finds from rows.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.scaling import row_weights
from crosscoders.state import State


def initial_state(
    sample: Float[Tensor, "row unit"],
    latents: int,
    k: int,
    kind: str,
    init: str | None,
    random: torch.Generator,
) -> tuple[State, str]:
    """The first weights, and which of "rows" and "axes" they came from."""
    x = sample * row_weights(sample).sqrt()
    directions = _mixed_rows(x, latents, random)
    count = min(3 * k, latents // 2, *x.shape)
    if init == "axes" or (init is None and kind != "relu" and k >= 8):
        share, axes = principal_axes(x[:2048], max(count, 1))
        if count and (init == "axes" or (count >= k and _is_low_rank(share, k))):
            return _from_axes(x, directions, axes[share > 1e-6], k), "axes"
    return _from_rows(x[:128], directions, k, kind), "rows"


def principal_axes(
    x: Float[Tensor, "row unit"], count: int
) -> tuple[Float[Tensor, " axis"], Float[Tensor, "axis unit"]]:
    """The leading axes about zero and their shares of the variance, by subspace iteration."""
    basis = x[:count].T
    for _ in range(3):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    _, singular, rotation = torch.linalg.svd(x @ basis, full_matrices=False)
    return (singular / x.norm().clamp_min(1e-12)).square(), rotation @ basis.T


def _is_low_rank(share: Float[Tensor, " axis"], k: int) -> bool:
    """Whether each of the first k/2 axes holds more than a k-th of the variance not yet taken."""
    share = share[: k // 2]
    return bool((k * share > 1 - share.cumsum(0) + share).all())


def _mixed_rows(x: Tensor, count: int, random: torch.Generator) -> Float[Tensor, "latent unit"]:
    """Unit vectors near rows of `x`. A second row is mixed in so that no two are equal."""
    rows = normalize(x)
    first = torch.randperm(max(count, len(x)), generator=random)[:count] % len(x)
    second = torch.randint(len(x), (count,), generator=random)
    mixed = rows[first.to(x.device)].add_(rows[second.to(x.device)], alpha=0.5)
    return normalize(mixed, out=mixed)


def _from_rows(x: Tensor, directions: Tensor, k: int, kind: str) -> State:
    """Tied weights, with the encoder's gain that best explains `x`."""
    values, indices = (x @ directions.T).topk(k)
    cut = values[:, -1].mean().clamp_min(0) * (kind == "relu" and 1 < k < len(directions))
    y = torch.einsum("rk,rku->ru", (values - cut).relu(), directions[indices])
    gain = (x * y).sum() / y.square().sum().clamp_min(1e-12)
    bias = (-gain * cut).repeat(len(directions))
    return State.fresh(gain * directions, bias, directions, x.new_zeros(x.shape[1]))


def _from_axes(x: Tensor, directions: Tensor, axes: Tensor, k: int) -> State:
    """Both signs of each axis, turned for sparsity; the other latents take what the axes leave."""
    axes = _sparsest_rotation(x @ axes.T, k).T @ axes if len(axes) > 1 else axes
    spare = directions[2 * len(axes) :]
    spare = normalize(spare - 0.99 * (spare @ axes.T) @ axes)
    # A spare latent's encoder is blind to the axes, or it would explain their part a second time.
    encoder = torch.cat([axes, -axes, 0.7 * (spare - (spare @ axes.T) @ axes)])
    decoder = torch.cat([axes, -axes, spare])
    return State.fresh(encoder, x.new_zeros(len(decoder)), decoder, x.new_zeros(x.shape[1]))


def _sparsest_rotation(x: Float[Tensor, "row axis"], k: int) -> Float[Tensor, "axis axis"]:
    """Alternately keep each row's largest coordinates, and solve Procrustes' problem for them."""
    rotation = torch.eye(x.shape[1], device=x.device)
    for _ in range(30):
        turned = x @ rotation
        cut = turned.abs().topk(min(k, x.shape[1] // 2)).values[:, -1:]
        u, _, v = torch.linalg.svd(x.T @ (turned * (turned.abs() >= cut)))
        rotation = u @ v
    return rotation
