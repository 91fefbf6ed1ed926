"""The first weights, taken from the data.

Rows of the data are a good start where it is sparse in many dimensions. Where it has few
dimensions, overlapping directions interfere in a linear encoder, and an orthogonal basis does far
better than anything that training finds from rows.
"""

from itertools import cycle, islice

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.config import Recipe
from crosscoders.schedule import RateSchedule
from crosscoders.state import State
from crosscoders.steps import make_step

TRIAL_STEPS = 20


def initial_state(
    sample: Float[Tensor, "row unit"],
    latents: int,
    k: int,
    kind: str,
    init: str | None,
    random: torch.Generator,
) -> tuple[State, str]:
    """The first weights, and which of "rows" and "axes" they came from."""
    x = sample / sample.norm(dim=1, keepdim=True).clamp_min(1)
    directions = _mixed_rows(x, latents, random)
    count = min(3 * k, latents // 2, *x.shape)
    if count and (init == "axes" or (init is None and kind != "relu" and 8 <= k <= count)):
        state = _from_axes(x[:2048], directions, principal_axes(x[:2048], count))
        if init == "axes" or _beats_rows(x, state, directions, k):
            return state, "axes"
    return _from_rows(x, directions, k, kind), "rows"


def principal_axes(x: Float[Tensor, "row unit"], count: int) -> Float[Tensor, "axis unit"]:
    """The leading axes about zero, by subspace iteration. Those without variance are left out."""
    basis = x[:count].T
    for _ in range(3):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    _, singular, rotation = torch.linalg.svd(x @ basis, full_matrices=False)
    return (rotation @ basis.T)[singular > 1e-3 * singular[0]]


def _beats_rows(x: Tensor, from_axes: State, directions: Tensor, k: int) -> bool:
    """Whether a short fit from the axes does clearly better than one from rows."""
    some = slice(max(1024, 8 * k))
    encoder, bias, decoder = from_axes.encoder[some], from_axes.bias[some], from_axes.decoder[some]
    trial = State.fresh(encoder.clone(), bias.clone(), decoder.clone(), from_axes.offset.clone())
    from_rows = _from_rows(x, directions[some].clone(), k, "topk")
    return bool(_trial_error(x, trial, k) < 0.85 * _trial_error(x, from_rows, k))


def _trial_error(x: Tensor, state: State, k: int) -> Float[Tensor, ""]:
    """The squared error on the first rows of `x` after a short topk fit, which changes `state`."""
    recipe = Recipe("topk", k, learning_rate=0.15, l1=0.0, revive=False, window=5.0)
    step, schedule = make_step(state, recipe, None, False), RateSchedule(TRIAL_STEPS, open=False)
    for batch in islice(cycle(x.split(256)), TRIAL_STEPS):
        step(batch, schedule.lr_scale)
        schedule.step += 1
    return step.gradients(x[:1024], 0.0).residual.float().square().sum()


def _mixed_rows(x: Tensor, count: int, random: torch.Generator) -> Float[Tensor, "latent unit"]:
    """Unit vectors near rows of `x`. A second row is mixed in so that no two are equal."""
    rows = normalize(x)
    first = torch.randperm(max(count, len(x)), generator=random)[:count] % len(x)
    second = torch.randint(len(x), (count,), generator=random)
    mixed = rows[first.to(x.device)].add_(rows[second.to(x.device)], alpha=0.5)
    return normalize(mixed, out=mixed)


def _from_rows(x: Tensor, directions: Tensor, k: int, kind: str) -> State:
    """Tied weights, with the encoder's gain that best explains some rows of `x`."""
    x = x[:128]
    values, indices = (x @ directions.T).topk(k)
    needs_bias = kind == "relu" and 1 < k < len(directions)
    cut = values[:, -1].mean().clamp_min(0) if needs_bias else x.new_zeros(())
    y = torch.einsum("rk,rku->ru", (values - cut).relu(), directions[indices])
    gain = (x * y).sum() / y.square().sum().clamp_min(1e-12)
    bias = (-gain * cut).repeat(len(directions))
    return State.fresh(gain * directions, bias, directions, x.new_zeros(x.shape[1]))


def _from_axes(x: Tensor, directions: Tensor, axes: Tensor) -> State:
    """Both signs of each axis, turned for sparsity; the other latents take what the axes leave."""
    axes = _quartimax((x @ axes.T).cpu()).to(x).T @ axes  # Small SVDs are slow on a GPU.
    spare = directions[2 * len(axes) :]
    spare = normalize(spare - 0.99 * (spare @ axes.T) @ axes)
    # A spare latent's encoder is blind to the axes, or it would explain their part a second time.
    encoder = torch.cat([axes, -axes, 0.7 * (spare - (spare @ axes.T) @ axes)])
    decoder = torch.cat([axes, -axes, spare])
    return State.fresh(encoder, x.new_zeros(len(decoder)), decoder, x.new_zeros(x.shape[1]))


def _quartimax(x: Float[Tensor, "row axis"]) -> Float[Tensor, "axis axis"]:
    """The rotation that maximises Σ (x @ rotation)⁴, which makes each row's coordinates sparse."""
    rotation = torch.eye(x.shape[1], device=x.device)
    for _ in range(60):
        u, _, v = torch.linalg.svd(x.T @ (x @ rotation) ** 3)
        rotation = u @ v
    return rotation
