import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import crosscoders
from crosscoders import (
    Config,
    ConfigError,
    Crosscoder,
    DataError,
    DivergedError,
    FormatError,
    evaluate,
    train,
    train_many,
    training,
)
from crosscoders.config import KINDS
from crosscoders.schedule import RateSchedule
from crosscoders.steps.update import Step
from tests.crosscoders.planted import noise, planted, recovery, same_bits

X, TRUTH = planted()
SMALL = Config(latents=64, k=3, steps=120, batch_size=128)


class Stop(Exception):
    pass


def stop_at(step):
    def callback(report):
        if report.step >= step:
            raise Stop

    return callback


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_finds_planted_features_with_k_latents_a_row(kind):
    # A prefix too small for the features would mix them, and one that just fits is slow to settle.
    prefixes, steps = ([len(TRUTH) + 8], 1500) if kind == "matryoshka" else (None, 500)
    coder = train(X[:3000], replace(SMALL, kind=kind, steps=steps, prefixes=prefixes))
    result = evaluate(coder, X[3000:])
    assert recovery(coder, TRUTH)[0] >= 0.95
    assert (2 if kind == "topk" else 2.6) < result.l0 < 3.4 and (result.fvu < 0.15).all()


def test_features_are_found_with_too_many_latents_and_too_large_a_k():
    x, truth = planted(rows=30_000, features=256, width=64, active=6)
    coder = train(x, Config(latents=1024, k=15, steps=800))
    found, ratio_error, angle_error = recovery(coder, truth)
    assert found >= 0.97 and ratio_error < 0.02 and angle_error < 2


def test_a_few_huge_rows_do_not_use_up_the_dictionary():
    x = X.clone()
    x[::100] = 2 + 50 * (X - 2).flatten(1).norm(dim=1).median() * noise(40, 2, 24) / 48**0.5
    assert recovery(train(x, replace(SMALL, steps=500)), TRUTH)[0] >= 0.95


def test_swapping_the_checkpoints_swaps_deleted_and_new():
    truth = TRUTH.clone()
    truth[:4, 1] = truth[4:6, 0] = 0
    x = torch.tensordot((noise(4000, 32) - 1.5).relu(), truth, dims=1)
    for order in ([0, 1], [1, 0]):
        directions = train(x[:, order], replace(SMALL, steps=500)).directions[:, order]
        unit = torch.nn.functional.normalize(directions.flatten(1))
        before, after = directions[(truth.flatten(1) @ unit.T).argmax(1)].norm(dim=2).T
        assert (after < 0.15 * before).nonzero().flatten().tolist() == [0, 1, 2, 3]
        assert (before < 0.15 * after).nonzero().flatten().tolist() == [4, 5]


def test_dead_latents_revive_within_a_short_run():
    start = train(X, SMALL)
    start.bias[:32] -= 0.5
    config = replace(SMALL, steps=400)
    assert evaluate(train(X, replace(config, revive=False), start=start), X).dead > 0.25
    assert evaluate(train(X, config, start=start), X).dead < 0.1


def test_low_rank_data_starts_from_its_axes_and_gains_by_it():
    x = (noise(4000, 48) * 0.85 ** torch.arange(48) @ noise(48, 48, seed=1)).view(-1, 2, 24)
    config = Config(latents=256, k=12, steps=150, batch_size=256)
    default, rows = train(x, config), train(x, replace(config, init="rows"))
    assert same_bits(default, train(x, replace(config, init="axes")))
    assert evaluate(default, x).fvu.mean() < 0.7 * evaluate(rows, x).fvu.mean()


def test_results_are_in_the_activations_own_units():
    scale = torch.tensor([[2.0**-30], [2.0**40]])
    plain, scaled = train(X, SMALL), train(X * scale, SMALL)
    torch.testing.assert_close(scaled.directions / scale, plain.directions)
    torch.testing.assert_close(scaled.encode(X * scale), plain.encode(X))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(100, 1, 2), (9, 2, 3), (150, 5, 1)])
def test_the_defaults_suit_tiny_inputs(shape, kind):
    x = noise(*shape).double()
    assert (evaluate(train(x, Config(kind=kind, max_steps=200)), x).fvu < 1).all()


def test_constant_activations_are_reproduced():
    x = torch.full((50, 2, 30), 0.1)
    coder = train(x, Config(latents=64, k=8, steps=20))
    assert torch.equal(coder.decode(coder.encode(x)), x)


def test_a_start_is_kept_by_a_tiny_step_and_left_unchanged():
    start = train(X, SMALL)
    coder = train(X, Config(steps=1, learning_rate=1e-9), start=start)
    torch.testing.assert_close(coder.encode(X[:50]), start.encode(X[:50]), atol=1e-4, rtol=0)
    torch.testing.assert_close(coder.offset, start.offset)
    train(X, SMALL, start=start)
    assert same_bits(start, train(X, SMALL))


def test_a_seed_gives_the_same_bits_whatever_else_is_going_on():
    first, state = train(X, SMALL), torch.get_rng_state()
    with torch.inference_mode():
        assert same_bits(first, train(X.split(777), SMALL, callback=Mock(), progress=True))
    with torch.autocast("cpu"):
        assert same_bits(first, train(X.clone().requires_grad_(), SMALL))
    assert not same_bits(first, train(X, replace(SMALL, seed=1)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["topk", "batchtopk", "matryoshka"])
def test_alike_fits_share_their_steps_and_end_as_they_would_alone(kind, monkeypatch):
    xs, together = [planted(rows=300, seed=seed)[0] for seed in range(3)], []
    configs = [Config(kind=kind, latents=48, k=3, steps=30, seed=seed) for seed in range(3)]
    finish = training.finish_together
    monkeypatch.setattr(training, "finish_together", lambda x: together.append(len(x)) or finish(x))
    for coder, x, config in zip(train_many(xs, configs), xs, configs, strict=True):
        assert same_bits(coder, train(x, config))
    assert together == [3]


def test_a_matryoshkas_prefix_explains_far_more_than_as_many_other_latents():
    x = planted()[0]

    def error(**settings):
        coder = train(x, Config(latents=64, k=3, steps=200, init="rows", **settings))
        latents = coder.encode(x) * (torch.arange(64) < 16)
        return (coder.decode(latents) - x).square().sum()

    assert error(kind="matryoshka", prefixes=[16]) < 0.8 * error(kind="batchtopk")


@pytest.mark.parametrize(
    "kind, prefixes", [("topk", [4]), ("matryoshka", [8, 4]), ("matryoshka", [99])]
)
def test_prefixes_that_do_not_nest_are_refused(kind, prefixes):
    with pytest.raises(ConfigError, match="prefixes"):
        Config(kind=kind, latents=16, prefixes=prefixes)


def test_an_encoder_with_few_rows_for_its_weights_is_tied_and_so_does_better_on_new_rows(
    monkeypatch,
):
    x = planted(rows=1500, features=128, width=96, active=4)[0]
    x = x + 0.05 * noise(*x.shape)
    config = Config(latents=256, k=5, steps=300)
    tied = evaluate(train(x[:700], config), x[700:]).fvu.mean()
    monkeypatch.setattr(Step, "tie", lambda *_: None)
    assert tied < 0.97 * evaluate(train(x[:700], config), x[700:]).fvu.mean()


def test_train_many_gives_what_train_does():
    xs, configs = [X, X[:500, :1, :7]], [SMALL, Config(kind="relu", max_steps=120, seed=3)]
    for coder, x, config in zip(train_many(xs, configs), xs, configs, strict=True):
        assert same_bits(coder, train(x, config))
    with pytest.raises(ConfigError, match="1 entries for 2"):
        train_many(xs, [SMALL])


def test_given_steps_are_exact_and_reach_the_trackers():
    run, writer = Mock(), Mock()
    train(X, SMALL, callback=crosscoders.log_to_wandb(run))
    assert [call.kwargs["step"] for call in run.log.call_args_list] == [50, 100, 120]
    metrics = run.log.call_args.args[0]
    assert set(metrics) == {"fvu", "l0", "dead", "learning_rate"}
    coder = train(X, SMALL, callback=crosscoders.log_to_tensorboard(writer))
    writer.add_scalar.assert_any_call("fvu", metrics["fvu"], 120)
    assert metrics["fvu"] == pytest.approx(float(evaluate(coder, X).fvu.mean()), rel=0.05)


def test_training_stops_on_held_out_error_and_not_on_training_error():
    x, reports = noise(400, 2, 50), []
    coder = train(x, Config(latents=512, k=2, held_out=0.5), callback=reports.append)
    assert reports[-1].step <= 600
    assert reports[-1].metrics["fvu"] > 0.9 > 0.7 > evaluate(coder, x).fvu.mean()


@pytest.mark.parametrize("floor_at, end", [(0, 400), (400, 1200), (10**6, 5000)])
def test_the_rate_decays_for_as_long_as_the_error_fell(floor_at, end):
    schedule = RateSchedule(5000, open=True)
    while schedule.open:
        schedule.step += schedule.steps_to_check
        schedule.observe(1 / min(schedule.step, floor_at + 1e-9))
    assert schedule.end == end and schedule.lr_scale == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("streamed, steps", [(False, None), (True, 160)])
def test_a_stopped_fit_resumes_to_the_same_bits(kind, streamed, steps, tmp_path):
    x = X.split(300) if streamed else X
    config = replace(SMALL, kind=kind, steps=steps, max_steps=300, buffer_bytes=X.nbytes // 4)
    with pytest.raises(Stop):
        train(x, config, resume=tmp_path, save_every=0, callback=stop_at(100))
    reports = []
    resumed = train(x, config, resume=tmp_path, callback=reports.append)
    assert reports[0].step == 150 and same_bits(resumed, train(x, config))
    assert same_bits(resumed, train(x, config, resume=tmp_path, callback=stop_at(0)))


def test_another_fits_state_is_not_resumed(tmp_path):
    train(X, SMALL, resume=tmp_path)
    changed = X.clone()
    changed[1234, 1, 5] += 1e-3
    for x, config in ((changed, SMALL), (X, replace(SMALL, seed=1))):
        with pytest.raises(FormatError, match="other activations, settings or start"):
            train(x, config, resume=tmp_path)


def test_a_save_made_mid_run_works_on_raw_activations_in_a_new_process(tmp_path):
    x, measured = X * 300 + 1000, []

    def save(report):
        if report.step == 100:
            report.crosscoder().save_pretrained(tmp_path)
            measured.append(report.metrics["fvu"])

    train(x, SMALL, callback=save)
    torch.save(x, tmp_path / "x.pt")
    script = (
        "import torch, crosscoders as c\n"
        "print(c.evaluate(c.Crosscoder.from_pretrained('.'), torch.load('x.pt')).fvu.mean().item())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert float(output) == pytest.approx(measured[0], rel=0.05)


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_a_diverged_fit_is_an_error_and_is_not_saved(rate, tmp_path):
    with pytest.raises(DivergedError, match="Lower `learning_rate`"):
        train(X, replace(SMALL, learning_rate=rate), resume=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "x, message",
    [
        (X[:0], "at least 2 rows"),
        ([], "no activations"),
        (X[:, 0], r"x\[:, None\]"),
        (X[:, :, :0], "must have shape"),
        (X.long(), "floating point"),
        (iter([np.zeros((5, 2, 3))]), "torch.as_tensor"),
        ([X, X[:, :1]], "Expected activations with"),
        (X.index_fill(0, torch.tensor(17), torch.nan), "row 17 of checkpoint 0"),
        ([X, X / 0], "NaN or infinity"),
    ],
)
def test_bad_activations_are_refused(x, message):
    with pytest.raises(DataError, match=message):
        train(x, SMALL)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"latents": 8, "k": 9}, r"number of latents \(8\)"),
        ({"kind": "gated"}, "Unknown kind"),
        ({"precision": "int8"}, "Unknown precision"),
        ({"steps": 0}, "`steps` must be"),
        ({"learning_rate": float("nan")}, "`learning_rate` must be"),
        ({"held_out": 1}, "`held_out` must be"),
        ({"device": "abacus"}, "cannot be used"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        train(X, Config(**settings))


def test_a_start_that_does_not_fit_is_refused():
    start = Crosscoder.from_tensors(TRUTH, torch.zeros(32), TRUTH, TRUTH[0])
    with pytest.raises(ConfigError, match="`start` has 32"):
        train(X, SMALL, start=start)
    with pytest.raises(DataError, match="Expected activations"):
        train(X[:, :1], start=start)


def test_an_odd_number_of_latents_trains_on_batches_of_any_size():
    x = torch.randn(3000, 1, 6, generator=torch.Generator().manual_seed(0)) @ torch.randn(6, 40)
    coder = crosscoders.train(x, crosscoders.Config(latents=281, k=8, steps=50, device="cpu"))
    assert crosscoders.evaluate(coder, x).fvu < 0.5


def test_one_huge_row_and_a_default_of_float64_change_little(tmp_path):
    torch.manual_seed(0)
    latents = (torch.rand(1500, 24) < 0.1) * torch.rand(1500, 24)
    x, config = (
        torch.tensordot(latents, torch.randn(24, 2, 12), 1),
        crosscoders.Config(latents=32, k=4, steps=100),
    )
    spoiled = x.clone()
    spoiled[7] = 1e6
    torch.set_default_dtype(torch.float64)
    try:
        coder = crosscoders.train(spoiled, config)
    finally:
        torch.set_default_dtype(torch.float32)
    clean = crosscoders.evaluate(crosscoders.train(x, config), x).fvu
    assert (crosscoders.evaluate(coder, x).fvu < 2 * clean).all()
    coder.save_pretrained(tmp_path)
    (tmp_path / "plain").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
