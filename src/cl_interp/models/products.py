"""Running a user's model with the faster of a CPU's matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from crosscoders.products import linear


class FastProducts(TorchFunctionMode):
    """Inside this block, a model's linear layers use `crosscoders.products.linear`."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is functional.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2's layers
            return linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})
