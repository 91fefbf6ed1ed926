"""The conditions under which a model's Jacobian products can be taken."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cl_interp.models.sites import evaluating


@contextmanager
def differentiating(model: object) -> Iterator[None]:
    """Gradients on, a module in evaluation mode, and no kernel that lacks a second derivative
    (fused attention) or rounds its inputs (TF32 convolutions). All is put back afterwards."""
    cudnn = torch.backends.cudnn
    with (
        evaluating(model) if isinstance(model, nn.Module) else nullcontext(),
        cudnn.flags(cudnn.enabled, cudnn.benchmark, None, cudnn.deterministic, allow_tf32=False),
        sdpa_kernel(SDPBackend.MATH),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        # torch's forward mode sets itself up with a function that torch has deprecated.
        warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
        yield
