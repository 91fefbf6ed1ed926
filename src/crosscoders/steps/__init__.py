"""One training step, computed in the way that suits the device and the size."""

from importlib.util import find_spec
from shutil import which

import torch

from crosscoders.config import Recipe
from crosscoders.state import State
from crosscoders.steps.dense import DenseStep
from crosscoders.steps.sparse import SparseStep
from crosscoders.steps.update import Step

TRITON_FROM = 2**21
"""Weights in the encoder from which Triton's kernels repay the seconds that compiling takes."""


def make_step(state: State, recipe: Recipe, precision: str | None, distributed: bool) -> Step:
    """The fastest step for this dictionary on its device."""
    device = state.bias.device
    dtype = getattr(torch, precision) if precision else fastest_dtype(device)
    step: type[Step] = DenseStep
    if device.type == "cpu" and recipe.kind != "relu":
        step = SparseStep
    elif device.type == "cuda" and state.encoder.numel() >= TRITON_FROM and _has_triton():
        from crosscoders.steps.fused import FusedStep

        step = FusedStep
    return step(state, recipe, dtype, distributed)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it, since emulating it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def _has_triton() -> bool:
    """Triton builds its launchers with the system's C compiler."""
    return bool(find_spec("triton") and (which("gcc") or which("clang")))
