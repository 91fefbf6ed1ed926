"""The conditions under which a user's model is run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

FULL = "float32"


def autocast(device: torch.device, precision: str) -> Any:
    """A context in which products are in this precision."""
    if precision == FULL:
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with each module's own flag put back afterwards."""
    flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, flag in flags:
            module.training = flag


def uncompiled() -> Any:
    """A context in which compiled modules run as plain ones. Compiled code skips later hooks."""
    if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and importing it is slow.
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)
