from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from cl_interp.analyses.ftle import ftle
from cl_interp.analyses.ntk import NetworkKernel
from cl_interp.errors import InputError


class Tripled(torch.autograd.Function):
    """As a fused kernel is written: with a backward pass, and no other derivative."""

    @staticmethod
    def forward(x):
        return 3 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 3 * gradient


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient.detach()


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.linear, self.layer = nn.Linear(4, 4), layer

    def forward(self, x):
        return self.layer(self.linear(x))


LAYERS = {
    "custom": Tripled.apply,
    "old style": OldStyle.apply,
    "beside a skip connection": lambda x: x + Tripled.apply(x),
}
INPUTS = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layer", LAYERS)
def test_ftle_refuses_a_layer_without_a_second_derivative(layer):
    with pytest.raises(InputError, match="lacks a derivative"):
        ftle(Net(LAYERS[layer]), INPUTS)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_kernel_refuses_a_layer_without_forward_mode(layer):
    with pytest.raises(InputError, match="lacks a derivative"):
        NetworkKernel(Net(LAYERS[layer])).coupling(INPUTS, INPUTS)


def test_the_models_other_failures_keep_their_own_message():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ftle(nn.Linear(5, 2), INPUTS)


def test_stock_attention_under_torchs_new_precision_flags(request):
    for backend, flag in (torch.backends.cudnn.conv, "ieee"), (torch.backends.cuda.matmul, "tf32"):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = flag
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = torch.nn.Sequential(layer, torch.nn.Flatten(), torch.nn.Linear(12, 2)).eval()
    x, kernel = torch.randn(2, 3, 4), NetworkKernel(model, ["0"])
    step = {name: 1e-3 * torch.randn_like(weight) for name, weight in kernel.weights.items()}
    moved = {name: weight + step[name] for name, weight in kernel.weights.items()}
    change = torch.func.functional_call(model, moved, x) - model(x)
    torch.testing.assert_close(kernel.push(x, step), change, atol=1e-4, rtol=0.05)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
