import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import nn
from torch.nn.functional import one_hot

import cl_interp
from cl_interp.analyses import ntk
from cl_interp.analyses.ntk import HeadKernel, NetworkKernel, agreement
from tests.cl_interp.analyses.studies import WIDTH, blobs, drifting, tasks_of
from tests.cl_interp.analyses.test_ftle import attentive, convolutional


def jacobian(model, inputs, names):
    weights = [x for name, x in model.named_parameters() if name.startswith(names)]
    rows = (torch.autograd.grad(y, weights, retain_graph=True) for y in model(inputs).flatten())
    return torch.stack(
        [nn.utils.parameters_to_vector(g.contiguous() for g in r) for r in rows]
    ).double()


def closed_form(old, new, residuals, ridge):
    gram = new @ new.T + ridge * torch.eye(len(new), device=new.device)
    return -old @ new.T @ torch.linalg.solve(gram, residuals.double().flatten())


def train_head(head, features, goals, ridge):
    """Minimise the summed squared loss plus a ridge toward the starting weights."""
    start = [x.detach().clone() for x in head.parameters()]
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        moved = sum((x - x0).square().sum() for x, x0 in zip(head.parameters(), start, strict=True))
        total = (head(features)[:, : goals.shape[1]] - goals).square().sum() + ridge * moved
        total.backward()
        return total

    optimizer.step(loss)


@pytest.mark.parametrize("build", [convolutional, attentive])
@pytest.mark.parametrize("subset", ["", "0"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_network_kernel_matches_explicit_jacobians(build, subset, device):
    model = nn.Sequential(build(), nn.Linear(24, 3)).to(device)
    old, new, residuals = (torch.randn(x).to(device) for x in ((5, 3, 8, 8), (6, 3, 8, 8), (6, 3)))
    kernel = NetworkKernel(model, [subset or "*"], batch_size=4, tolerance=1e-4)
    found, modes = kernel.forecast(old, new, residuals, ridge=0.5), kernel.modes(old, 3)
    assert model.training
    a, b = (jacobian(model.eval(), x, subset) for x in (old, new))
    expected = closed_form(a, b, residuals, 0.5)
    assert (found.flatten() - expected).norm() < 0.01 * expected.norm()
    assert modes.values.tolist() == approx(
        torch.linalg.eigvalsh(a @ a.T).flip(0)[:3].tolist(), 0.01
    )
    vectors = modes.vectors.flatten(1).double()
    assert (vectors @ a).square().sum(1).tolist() == approx(modes.values.tolist(), 0.01)
    assert float(kernel.coupling(old, new).sum().sqrt()) == approx(float((a @ b.T).norm()), 0.35)


@given(st.integers(1, 20), st.integers(1, 4), st.booleans(), st.booleans())
def test_the_head_kernel_matches_explicit_jacobians(count, outputs, bias, masked):
    torch.manual_seed(count)
    head, old, new = nn.Linear(6, outputs, bias), torch.randn(4, 6), torch.randn(count, 6)
    residuals, trained = torch.randn(count, outputs), torch.rand(count, outputs) > 0.4 * masked
    a, b = jacobian(head, old, ""), jacobian(head, new, "") * trained.reshape(-1, 1)
    expected = closed_form(a, b, residuals, 0.3).float()
    for kernel in (HeadKernel(outputs, bias), NetworkKernel(head, tolerance=1e-6)):
        found = kernel.forecast(old, new, residuals, 0.3, trained)
        torch.testing.assert_close(found.flatten(), expected, atol=1e-4, rtol=1e-4)
    kernel = HeadKernel(outputs, bias)
    torch.testing.assert_close(
        kernel.coupling(old, new, trained).flatten(), (a @ b.T).square().sum(1)
    )
    modes = kernel.modes(old, 10)
    repeated = modes.values.repeat_interleave(modes.repeats)
    torch.testing.assert_close(repeated, torch.linalg.eigvalsh(a @ a.T).flip(0))
    assert float(modes.energy(expected.view(4, -1) + 1).sum()) == approx(1, abs=1e-4)


def test_the_forecast_matches_real_training_of_a_linear_head():
    torch.manual_seed(0)
    (old, _), (new, y), head = blobs([0, 1], 30), blobs([2, 3], 50), nn.Linear(WIDTH, 4)
    before, goals = head(old).detach(), one_hot(y).float()
    forecast = HeadKernel(4).forecast(old, new, head(new).detach() - goals, ridge=30.0)
    train_head(head, new, goals, 30.0)
    found = agreement(forecast, head(old).detach() - before)
    assert min(found.cosine, found.centred_cosine) > 0.9999
    assert found.norm_ratio == approx(1, abs=1e-3)


def test_a_drift_planted_in_two_modes_has_their_rank():
    modes = HeadKernel(3).modes(blobs([0, 1], 20)[0], 5)
    drift = (modes.vectors[0] + modes.vectors[1]) * torch.tensor([1.0, -2, 3])
    assert modes.energy(drift).tolist() == approx([0.5, 0.5, 0, 0, 0])
    assert ntk.vulnerable_rank(modes, drift) == 6
    assert ntk.vulnerable_rank(modes, 0 * drift) is None
    turned = 0.5 * modes.vectors[:1] + 0.75**0.5 * modes.vectors[4:]
    first, second = (ntk.Modes(modes.values[:1], x) for x in (modes.vectors[:1], turned))
    assert ntk.principal_angles(first, second).tolist() == approx([60])


def test_a_shared_offset_earns_no_centred_cosine():
    torch.manual_seed(0)
    found = agreement(torch.randn(500, 4) + 10, torch.randn(500, 4) + 10)
    assert found.cosine > 0.98 > 0.1 > abs(found.centred_cosine)
    assert math.isnan(agreement(torch.zeros(3, 2), torch.ones(3, 2)).cosine)


@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
def test_the_class_that_a_new_one_sits_on_is_at_risk_though_the_head_must_grow(loss):
    torch.manual_seed(0)
    inputs, targets = blobs([0, 1], 20, spread=3)
    model = nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, 2))
    train_head(model[2], model[:2](inputs).detach(), one_hot(targets).float(), 0.1)
    # The new class looks just like class 1, and class 0 is replayed.
    new = blobs([0, 1], 20, seed=1, spread=3)[0], 2 * targets
    risk = ntk.at_risk(model, (inputs, targets), new, loss=loss)
    assert risk.by_class().fall.to_dict() == {1: 1, 0: 0}
    assert model.training
    assert model[2].out_features == 2


@pytest.mark.parametrize("grows", [False, True])
def test_both_kernels_are_exact_on_a_run_that_meets_the_assumptions(grows, tmp_path):
    torch.manual_seed(0)
    tasks, checkpoints = tasks_of([(0, 1), (2, 3), (4, 5)], per_class=15), []
    model = nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, 2 if grows else 6))
    for index, task in enumerate(tasks):
        if grows and index:
            model[2].weight = nn.Parameter(nn.functional.pad(model[2].weight, (0, 0, 0, 2)))
            model[2].bias = nn.Parameter(nn.functional.pad(model[2].bias, (0, 2)))
        data = [[x[:4] for x in old.train.tensors] for old in tasks[:index]] + [task.train.tensors]
        inputs, labels = map(torch.cat, zip(*data, strict=True))
        train_head(model[2], model[:2](inputs).detach(), one_hot(labels).float(), 0.5)
        checkpoints.append(copy.deepcopy(model))
    replay = [0, 1, 2, 3, 30, 31, 32, 33]
    study = cl_interp.Study(scenario="class", tasks=tasks, checkpoints=checkpoints, replay=replay)
    analysis = ntk.analysis(ridge=0.5, modes=3)
    findings = analysis.compute(cl_interp.record(study, tmp_path))
    forecasts = findings.tables["forecasts"].set_index("kernel")
    assert len(forecasts) == 6
    assert forecasts.centred_cosine["head"].min() > 0.9999
    assert forecasts.centred_cosine["network"].min() > 0.99
    assert forecasts.baseline_centred_cosine.max() < 0.9
    assert findings.tables["subspaces"].query("kernel == 'head'").largest_angle.max() < 0.01
    assert "is exact" in analysis.draw(findings).finding
    again = analysis.compute(cl_interp.Context.open(tmp_path))
    assert again.tables["images"].equals(findings.tables["images"])


def test_separate_heads_do_not_couple_and_the_report_says_what_fails(tmp_path):
    analysis = ntk.analysis(images=8, modes=2)
    findings = analysis.compute(cl_interp.record(drifting("task"), tmp_path))
    coupling = findings.tables["forecasts"].set_index("kernel").coupling
    assert coupling["head"].max() == 0 < coupling["network"].min()
    assert "squared loss, and the features moved" in analysis.draw(findings).finding


def test_bad_settings_are_refused_with_a_suggestion():
    with pytest.raises(cl_interp.InputError, match=r"No parameter matches 'wieght'.*'weight'"):
        NetworkKernel(nn.Linear(2, 2), ["wieght"])
    for settings in ({"kernels": ["haed"]}, {"loss": "mse"}, {"ridge": 0.0}, {"images": 0}):
        with pytest.raises(cl_interp.InputError):
            ntk.analysis(**settings)
