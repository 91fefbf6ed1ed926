"""The conditions under which a model's Jacobian products can be taken."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cl_interp.errors import InputError
from cl_interp.models.sites import evaluating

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
        try:
            yield
        except RuntimeError as error:
            if not _LACKING.search(str(error)):
                raise
            raise not_differentiable(re.split(r"\.\s|\n", str(error))[0].rstrip(".")) from error
