"""Every step against a dense autograd version in float64."""

import copy
import math
import os
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

from crosscoders.config import KINDS, Recipe
from crosscoders.state import State
from crosscoders.steps import loss, sparse
from crosscoders.steps.dense import DenseStep
from crosscoders.steps.sparse import SparseStep
from tests.crosscoders.planted import noise

RECIPE = Recipe(kind="topk", k=5, learning_rate=0.1, l1=0.05, revive=True, window=5.0)


def recipe_of(kind, **changes):
    return replace(RECIPE, kind=kind, prefixes=(8, 30) if kind == "matryoshka" else (), **changes)


def problem(rows=40, latents=96, units=18, device="cpu"):
    x = noise(rows, units) / units**0.5
    x[0] *= 20
    weights = (
        noise(latents, units, seed=1) / 3,
        noise(latents, seed=2) / 30 - 0.05,
        normalize(noise(latents, units, seed=3)),
        noise(units, seed=4) / 30,
    )
    state = State.fresh(*(w.to(device) for w in weights))
    state.threshold.copy_(0.3 + noise(latents, seed=6).sigmoid() / 5)
    return x.to(device), state


def reference(x, state, recipe, active=None):
    """(w r, which latents fire, the gradients of encoder, bias, decoder and offset)."""
    weights = [w.double().requires_grad_() for w in [*vars(state).values()][:4]]
    encoder, bias, decoder, offset = weights
    pre = x.double() @ encoder.T + bias
    if active is None and recipe.kind == "topk":
        active = (pre > 0) & (pre >= pre.topk(recipe.k).values[:, -1:])
    elif active is None and recipe.kind == "jumprelu":
        active = pre > state.threshold
    elif active is None and recipe.kind in ("batchtopk", "matryoshka"):
        active = (pre > 0) & (pre >= pre.flatten().topk(recipe.k * len(x)).values[-1])
    elif active is None:
        active = pre > 0
    z = pre * active
    r, w = z @ decoder + offset - x, (3 / x.norm(dim=1, keepdim=True)).clamp(max=1) ** 2
    cost = z if recipe.kind == "relu" else loss.WEAK * (1 - torch.exp(-z / loss.WEAK))
    errors = [r, *(z[:, :n] @ decoder[:n] + offset - x for n in recipe.prefixes)]
    total = sum((w * error**2).sum() for error in errors) / 2 / len(errors)
    if recipe.kind != "jumprelu":
        total += recipe.l1 * (w.sqrt() * cost).sum()
    return (w * r).detach(), active, torch.autograd.grad(total, weights)


def assert_near(actual, expected, tolerance):
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def make(path, state, recipe, dtype):
    if path == "fused":
        from crosscoders.steps.fused import FusedStep

        return FusedStep(state, recipe, dtype, False)
    return (SparseStep if path == "sparse" else DenseStep)(state, recipe, dtype, False)


GPU = () if os.environ.get("TRITON_INTERPRET") else pytest.mark.gpu
CUDA = "cuda" if GPU else "cpu"
PATHS = [
    *[("dense", kind, "cpu") for kind in KINDS],
    *[("sparse", kind, "cpu") for kind in KINDS if kind != "relu"],
    *[pytest.param(path, kind, CUDA, marks=GPU) for path in ("dense", "fused") for kind in KINDS],
]


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(sparse, "BLOCK_WEIGHTS", 700)


def check_gradients(path, recipe, x, state, dtype):
    gradients = make(path, state, recipe, dtype).gradients(x, recipe.l1)
    _, encoder, decoder = zip(*gradients.blocks, strict=True)
    found = torch.cat(encoder), gradients.bias, torch.cat(decoder), gradients.offset[0]
    residual, active, expected = reference(x, state, recipe)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    assert torch.equal(gradients.fired.long(), active.sum(0))
    for actual, wanted in zip((gradients.residual, *found), (residual, *expected), strict=True):
        assert_near(actual, wanted, tolerance)


def without_ties(x, state, k):
    """Make the winners clear, so that rounding to bfloat16 cannot change which latents fire."""
    latents = len(state.encoder)
    state.encoder.mul_(0.05)
    state.bias.fill_(-0.5)
    x[:, : 2 * k] = 0
    for unit, latent in enumerate(noise(latents).argsort()[: 2 * k]):
        state.encoder[latent, unit] = 4
    winners = noise(len(x), 2 * k, seed=5).argsort()[:, :k].to(x.device)
    x.scatter_(1, winners, 0.3)
    x[0, 2 * k :] *= 0.3
    state.bias[(state.encoder.amax(1) < 4).nonzero()[::2]] = 0.2


@pytest.mark.parametrize("path, kind, device", PATHS)
def test_float32_gradients_match_autograd(path, kind, device):
    check_gradients(path, recipe_of(kind), *problem(device=device), torch.float32)


@pytest.mark.parametrize("path, kind, device", PATHS)
def test_bfloat16_gradients_match_autograd(path, kind, device):
    x, state = problem(device=device)
    without_ties(x, state, RECIPE.k)
    check_gradients(path, recipe_of(kind), x, state, torch.bfloat16)


@pytest.mark.parametrize("latents, units, k", [(5000, 300, 24), (2**16, 140, 64), (4, 18, 1)])
@pytest.mark.parametrize(
    "path, device", [("sparse", "cpu"), pytest.param("fused", CUDA, marks=GPU)]
)
def test_awkward_sizes(path, device, latents, units, k, monkeypatch):
    monkeypatch.setattr(sparse, "BLOCK_WEIGHTS", 2**18)
    x, state = problem(9, latents, units, device)
    without_ties(x, state, k)
    check_gradients(path, replace(RECIPE, k=k), x, state, torch.bfloat16)


@pytest.mark.parametrize("path, kind, device", PATHS)
def test_each_latent_steps_against_autograds_gradient_and_all_paths_alike(path, kind, device):
    x, state = problem(device=device)
    recipe = recipe_of(kind, revive=False)
    twin = copy.deepcopy(state)
    step, plain = (
        make(path, state, recipe, torch.float32),
        make("dense", twin, recipe, torch.float32),
    )
    for _ in range(3):
        old = copy.deepcopy(state)
        _, _, (encoder, bias, decoder, offset) = reference(x, old, recipe)
        step(x, 1.0)
        plain(x, 1.0)
        fired = encoder.any(1)
        downhill = torch.cosine_similarity(old.encoder - state.encoder, encoder.float())[fired]
        assert fired.any() and downhill.min() > 0.999
        assert torch.equal(state.encoder[~fired], old.encoder[~fired])
        assert (
            ((state.bias - old.bias) * bias).max()
            <= 0
            < ((old.offset - state.offset) * offset).sum()
        )
        assert ((state.decoder - old.decoder) * decoder).sum() < 0
        assert_near(state.decoder.norm(dim=1), torch.ones_like(state.bias), 1e-5)
        for name, tensor in vars(state).items():
            assert_near(tensor, getattr(twin, name), 1e-3)


@pytest.mark.parametrize("path, kind, device", PATHS)
def test_slow_state_stays_float32_and_the_rounded_copies_follow_it(path, kind, device):
    x, state = problem(device=device)
    step = make(path, state, recipe_of(kind), torch.bfloat16)
    step(x, 1.0)
    assert {tensor.dtype for tensor in vars(state).values()} == {torch.float32}
    assert_near(step.encoder, state.encoder, 2**-7)
    assert_near(step.decoder, state.decoder, 2**-7)


@pytest.mark.parametrize("path, kind, device", PATHS)
def test_revival_moves_dead_latents_only_and_only_when_on(path, kind, device):
    x, before = problem(device=device)
    before.bias[:10] = -100
    before.frequency[10:] = 0.5
    on, off = copy.deepcopy(before), copy.deepcopy(before)
    make(path, on, recipe_of(kind), torch.float32)(x, 1.0)
    make(path, off, recipe_of(kind, revive=False), torch.float32)(x, 1.0)
    eased = (on.bias - off.bias) + (off.threshold - on.threshold)
    assert (eased[:10] > 0).all() and not eased[10:].any() and (off.bias[:10] == -100).all()
    assert all(torch.equal(vars(on)[n], vars(off)[n]) for n in ("encoder", "decoder", "offset"))


@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_a_thresholds_gradient_is_the_slope_of_the_expected_loss(path):
    """On many rows the loss is smooth in a threshold, so a finite difference can check it."""
    x, state = problem(rows=200_000, latents=3, units=4)
    recipe, step = recipe_of("jumprelu", l1=0.3), 0.1

    def total(latent, log_change):
        moved = copy.deepcopy(state)
        moved.threshold[latent] *= math.exp(log_change)
        residual, active, _ = reference(x, moved, recipe)
        return residual[1:].square().sum() / 2 + recipe.l1**2 / 2 * active.sum()

    x = x / x.norm(dim=1, keepdim=True).clamp_min(2.9) * 2.9
    slopes = torch.stack([total(n, step) - total(n, -step) for n in range(3)]) / (2 * step)
    found = make(path, state, recipe, torch.float32).gradients(x, recipe.l1).threshold
    assert_near(found / (2 * loss.NEAR), slopes, 0.15)


def test_tying_shrinks_only_what_is_not_along_the_decoder():
    _, state = problem()
    along = (state.encoder * state.decoder).sum(1, keepdim=True) * state.decoder
    expected = along + (state.encoder - along) / 2
    step = make("sparse", state, RECIPE, torch.bfloat16)
    step.tie(math.log(2))
    assert_near(state.encoder, expected, 1e-5)
    assert_near(step.encoder, expected, 2**-7)


def test_a_batch_on_which_nothing_fires_moves_no_direction():
    x, state = problem()
    state.bias.fill_(-100)
    before = state.decoder.clone()
    make("sparse", state, RECIPE, torch.bfloat16)(x, 1.0)
    torch.testing.assert_close(state.decoder, before)


def test_the_sparse_step_allocates_nothing_large(monkeypatch):
    monkeypatch.setattr(sparse, "BLOCK_WEIGHTS", 2**14)
    x, state = problem(rows=128, latents=4096, units=128)
    step = make("sparse", state, RECIPE, torch.bfloat16)
    step(x, 1.0)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function._schema.returns[0].alias_info is None:
                results = result if isinstance(result, tuple) else [result]
                sizes.extend(
                    r.numel() for r in results if torch.is_tensor(r) and not r.is_sparse_csr
                )
            return result

    with Watch():
        step(x, 1.0)
    assert max(sizes) <= 128 * 4096 / 8
