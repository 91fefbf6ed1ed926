import math

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import nn

import cl_interp
from cl_interp.analyses import ftle as module
from cl_interp.analyses.ftle import dead_units, differentiable_ftle, ftle
from tests.cl_interp.analyses.studies import drifting


def exact(model, inputs, create_graph=False):
    jacobians = (
        torch.autograd.functional.jacobian(model, x[None], create_graph).reshape(-1, x.numel())
        for x in inputs
    )
    return torch.stack([torch.linalg.svdvals(j)[0].log() for j in jacobians])


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Dropout(), nn.Flatten(), nn.Linear(54, 24))
    model(3 * torch.randn(16, 3, 8, 8))
    return model


def attentive():
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 24, "depth": 1, "num_classes": 0}
    return timm.create_model("vit_tiny_patch16_224", **sizes)


@pytest.mark.parametrize("build", [convolutional, attentive])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_largest_stretch_matches_the_full_jacobians(build, device):
    model, inputs = build().to(device), torch.randn(10, 3, 8, 8).to(device)
    state = {name: x.clone() for name, x in model.state_dict().items()}
    with torch.no_grad():
        found = ftle(model, inputs, batch_size=4)
    assert model.training
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert found.converged.all()
    assert found.steps.max() < 24
    assert (found.values - exact(model.eval(), inputs)).abs().max() < 0.01


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-20, 1, 1e20]))
def test_a_linear_map_of_any_shape_and_scale_has_its_own_norm(rows, columns, scale):
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    found = ftle(lambda x: x @ (scale * weight), torch.ones(2, rows), tolerance=1e-4, depth=2)
    expected = (math.log(scale) + float(torch.linalg.svdvals(weight)[0].log())) / 2
    assert found.values.tolist() == approx([expected] * 2, abs=1e-3)


def test_an_ignored_image_has_minus_infinity_and_no_gradient():
    scale, inputs = torch.tensor(2.0, requires_grad=True), torch.tensor([[-1.0] * 6, [1.0] * 6])
    found = ftle(lambda x: scale * x.relu(), inputs)
    assert found.values.tolist() == [-math.inf, approx(math.log(2))]
    assert found.converged.all()
    differentiable_ftle(lambda x: scale * x.relu(), inputs).sum().backward()
    assert scale.grad == approx(0.5)


def test_stopping_early_gives_a_lower_bound_that_is_marked():
    model, inputs = convolutional().eval(), torch.randn(4, 3, 8, 8)
    found = ftle(model, inputs, max_steps=2)
    assert not found.converged.any()
    assert (found.values < exact(model, inputs)).all()


@pytest.mark.parametrize("build", [convolutional, attentive])
def test_the_regulariser_has_the_gradient_of_the_exact_exponent(build):
    model, inputs = build(), torch.randn(2, 3, 8, 8)
    weights = [x for x in model.parameters() if x.ndim in (2, 4)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.autograd.grad(exact(model.eval(), inputs, True).square().sum(), weights)
    penalty = differentiable_ftle(model.train(), inputs, tolerance=1e-5).square().sum()
    found = torch.autograd.grad(penalty, weights)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-2)


def test_the_regulariser_joins_a_training_loss_in_either_order():
    model, inputs = convolutional(), torch.randn(4, 3, 8, 8)
    (
        model(inputs).sum() + differentiable_ftle(model, inputs).sum() + model(inputs).sum()
    ).backward()
    assert all(x.grad.isfinite().all() for x in model.parameters())


def test_what_has_no_exponent_is_refused():
    model, inputs = convolutional(), torch.randn(4, 3, 8, 8)
    cases = {
        "affect each other": (lambda x: model(x), inputs),
        "real numbers": (model, inputs.long()),
        "has none": (lambda x: x.detach(), inputs),
        "not finite": (torch.sqrt, inputs),
    }
    for message, arguments in cases.items():
        with pytest.raises(cl_interp.InputError, match=message):
            ftle(*arguments)


def test_dead_units_and_rank():
    h = torch.tensor([[1.0, 0, 0, 7], [-1, 0, 0, 7], [0, 1, 0, 7], [0, -1, 0, 7]])
    assert dead_units(h).tolist() == [False, False, True, True]
    assert module.feature_rank(h) == approx(2)


@pytest.mark.parametrize(("gain", "word"), [(0.5, "collapsing"), (1, "steady"), (2, "stretching")])
def test_the_report_names_a_planted_trend(gain, word, tmp_path):
    study = drifting()
    first = study.checkpoints[0][0].weight.detach().clone()
    for index, model in enumerate(study.checkpoints):
        model[0].weight.data, model[1] = gain**index * first, nn.Identity()
    analysis = module.analysis(images=8)
    findings = analysis.compute(cl_interp.record(study, tmp_path))
    images = findings.tables["images"]
    expected = (torch.linalg.svdvals(first)[0].item() * gain**images.checkpoint).map(math.log)
    assert images.ftle.tolist() == approx(expected.tolist(), abs=0.01)
    assert f"geometry is {word}" in analysis.draw(findings).finding
    # A second run finds every exponent in the store, and so needs no model.
    assert analysis.compute(cl_interp.Context.open(tmp_path)).tables["images"].equals(images)
