"""Large float32 matrix products on a CPU.

torch multiplies with MKL, which leaves half of an AMD processor's vector units idle, but convolves
with oneDNN, which does not. A linear layer is a convolution of size one.
"""

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_ROWS, _FEWEST_WEIGHTS = 128, 2**13
_OUTPUTS_AT_ONCE = 2048
"""oneDNN rearranges the weights in each call, which is cheap only while they fit the cache."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, but for rounding."""
    if not _suits_convolution(x, weight, bias):
        return functional.linear(x, weight, bias)
    if len(weight) > 2 * _OUTPUTS_AT_ONCE:
        weights = weight.split(_OUTPUTS_AT_ONCE)
        biases = [None] * len(weights) if bias is None else bias.split(_OUTPUTS_AT_ONCE)
        return torch.cat([linear(x, *part) for part in zip(weights, biases, strict=True)], -1)
    pixels = x.reshape(1, 1, -1, x.shape[-1]).movedim(-1, 1)
    product = functional.conv2d(pixels, weight[..., None, None], bias)
    return product.movedim(1, -1).reshape(*x.shape[:-1], -1)


def linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> None:
    """The same for a matrix `x`, written into `out` with no temporary of that size."""
    if not _suits_convolution(x, weight, bias):
        torch.addmm(bias, x, weight.T, out=out)
        return
    for first in range(0, len(weight), _OUTPUTS_AT_ONCE):
        some = slice(first, first + _OUTPUTS_AT_ONCE)
        out[:, some] = linear(x, weight[some], bias[some])


def _suits_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.ndim == 2
        and weight.numel() >= _FEWEST_WEIGHTS
        and x.numel() >= _FEWEST_ROWS * weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and torch.backends.mkldnn.is_available()
    )
