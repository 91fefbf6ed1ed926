"""What only a GPU has. The other tests also train on the GPU where there is one."""

from dataclasses import replace

import pytest
import torch

from crosscoders import Config, evaluate, fit, refit, steps, train, train_many
from crosscoders.config import KINDS
from tests.crosscoders.planted import planted, recovery, same_bits

pytestmark = pytest.mark.gpu

X, TRUTH = planted()
CONFIG = Config(latents=64, k=3, steps=400, batch_size=128)


@pytest.fixture(params=["dense", "fused"])
def either_step(request, monkeypatch):
    monkeypatch.setattr(steps, "TRITON_FROM", 0 if request.param == "fused" else 2**60)


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_replays_the_plain_steps(kind, either_step, monkeypatch):
    config = replace(CONFIG, kind=kind)
    graphed = train(X, config)
    assert recovery(graphed, TRUTH)[0] >= 0.9
    monkeypatch.setattr(
        fit, "Graphed", lambda step, device: lambda x, p: step(x, torch.tensor(p, device=device))
    )
    assert same_bits(graphed, train(X, config))


def test_steps_never_wait_for_the_device(either_step):
    running = fit.Fit(X, CONFIG)
    running.advance(2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        running.advance(100)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert running.schedule.step == 102


def test_prefetched_rows_train_as_resident_ones_do(monkeypatch):
    resident = train(X, CONFIG)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    assert same_bits(resident, train(X, CONFIG))


def test_fits_that_share_the_gpu_do_not_disturb_each_other():
    configs = [replace(CONFIG, seed=seed, steps=None, max_steps=300) for seed in range(18)]
    coders = train_many([X] * 18, configs)
    assert all(same_bits(coders[i], train(X, configs[i])) for i in (0, 7, 17))


def test_activations_on_the_gpu_give_a_crosscoder_there():
    coder = refit(train(X.cuda(), CONFIG), X)
    assert coder.directions.is_cuda and not coder.encode(X).is_cuda
    on_cpu = refit(train(X, replace(CONFIG, device="cpu")), X)
    assert evaluate(coder, X).fvu.mean() == pytest.approx(evaluate(on_cpu, X).fvu.mean(), rel=0.2)
