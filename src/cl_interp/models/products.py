"""Large float32 matrix products on a CPU.

torch multiplies with MKL, which leaves half of an AMD processor's vector units idle, but convolves
with oneDNN, which does not. A linear layer is a convolution of size one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_FEWEST_ROWS, _FEWEST_WEIGHTS = 128, 2**15
_OUTPUTS_AT_ONCE = 2048
"""oneDNN rearranges the weights in each call, which is cheap only while they fit the cache."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, but for rounding."""
    if not (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.ndim == 2
        and weight.numel() >= _FEWEST_WEIGHTS
        and x.numel() >= _FEWEST_ROWS * weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and torch.backends.mkldnn.is_available()
    ):
        return functional.linear(x, weight, bias)
    if len(weight) > 2 * _OUTPUTS_AT_ONCE:
        weights = weight.split(_OUTPUTS_AT_ONCE)
        biases = [None] * len(weights) if bias is None else bias.split(_OUTPUTS_AT_ONCE)
        return torch.cat([linear(x, *part) for part in zip(weights, biases, strict=True)], -1)
    pixels = x.reshape(1, 1, -1, x.shape[-1]).movedim(-1, 1)
    product = functional.conv2d(pixels, weight[..., None, None], bias)
    return product.movedim(1, -1).reshape(*x.shape[:-1], -1)


class FastProducts(TorchFunctionMode):
    """Inside this block, a model's linear layers use `linear`."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is functional.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2's layers
            return linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})
