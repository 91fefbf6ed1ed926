"""The conditions under which a model's Jacobian products can be taken."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cl_interp.errors import InputError
from cl_interp.models.running import evaluating

# torch has no one exception for a derivative that it lacks.
_LACKING = re.compile(
    "derivative for .* is not implemented|forward AD|forward mode AD|setup_context|"
    "once_differentiable|does not require grad|not have been used in the graph"
)


def not_differentiable(cause: str) -> InputError:
    """The error for a model whose Jacobian products cannot be taken."""
    return InputError(
        "A layer of the model lacks a derivative: FTLE needs second derivatives, and the network's "
        f"tangent kernel forward-mode ones ({cause}). Write that layer with plain torch "
        'operations, or leave "ftle" and "ntk" out of `analyses`.'
    )


@contextmanager
def _exact_kernels() -> Iterator[None]:
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def differentiating(model: object) -> Iterator[None]:
    """Gradients on, a module in evaluation mode, and no kernel that lacks a second derivative
    (fused attention) or rounds its inputs (TF32). All is put back afterwards."""
    with (
        evaluating(model) if isinstance(model, nn.Module) else nullcontext(),
        _exact_kernels(),
        sdpa_kernel(SDPBackend.MATH),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        # torch's forward mode sets itself up with a function that torch has deprecated.
        warnings.filterwarnings("ignore", "`torch.jit.script` is")
        try:
            yield
        except RuntimeError as error:
            if not _LACKING.search(str(error)):
                raise
            raise not_differentiable(re.split(r"\.\s|\n", str(error))[0].rstrip(".")) from error
