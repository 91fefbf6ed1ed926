"""Copies of a live model that share nothing with it."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from cl_interp.errors import InputError
from cl_interp.memory import tolerating
from cl_interp.models.heads import agree
from cl_interp.models.outputs import logits_of
from cl_interp.models.running import evaluating, uncompiled, unwrapped


def copied(model: nn.Module, name: str = "The model") -> nn.Module:
    """A frozen copy of the model, without its wrappers."""
    model = unwrapped(model)
    # Outputs that a model keeps as attributes cannot be copied while they hold a graph.
    kept = (value for module in model.modules() for value in vars(module).values())
    memo: dict[int, Any] = {
        id(t): t.detach() for t in kept if getattr(t, "grad_fn", None) is not None
    }
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot be copied ({error}). Pass only the network inside it."
        ) from error
    for tensor in memo.values():
        if isinstance(tensor, Tensor) and tensor.is_leaf and tensor.requires_grad:
            tensor.requires_grad_(False).grad = None
    for module in filter(_has_wrapped_forward, twin.modules()):
        del module.forward
    return twin


def require_faithful(snapshot: nn.Module, live: nn.Module, inputs: Tensor) -> None:
    """Refuse a copy that still runs the live model's weights, or that computes something else."""
    live, ours, theirs = unwrapped(live), None, None
    # A model that cannot run at all is refused on its first use, with the reason.
    with tolerating(Exception), uncompiled(), evaluating(snapshot), evaluating(live):
        with torch.enable_grad():
            ours = _logits(snapshot, inputs)
        with torch.no_grad():
            theirs, again = _logits(live, inputs), _logits(live, inputs)
    if ours is None or theirs is None:
        return
    if ours.requires_grad:
        raise InputError(
            "A copy of the model still runs weights outside it, so every checkpoint would see "
            "their latest values. Look for a `forward` that was replaced on a module, or for a "
            "hook or a global variable that refers to the live network."
        )
    # Autocast rounds the live model's outputs, and noise is refused on first use.
    comparable = agree(theirs, again) and not any(map(_has_wrapped_forward, live.modules()))
    if comparable and not agree(ours.to(theirs.device), theirs):
        raise InputError(
            "A copy of the model gives other logits than the model itself. Look for state that "
            "`copy.deepcopy` drops, as under a `__deepcopy__` or `__getstate__` of its own."
        )


def _logits(model: nn.Module, inputs: Tensor) -> Tensor:
    weight = next(model.parameters())
    return logits_of(model(inputs.to(weight if inputs.is_floating_point() else weight.device)))


def _has_wrapped_forward(module: nn.Module) -> bool:
    """Whether `forward` is its class's own inside a wrapper, such as autocast or `torch.compile`.
    The wrapper holds the module that it was made for, and a copy would go on running that one."""
    if (wrapper := vars(module).get("forward")) is None:
        return False
    inner = inspect.unwrap(vars(module).get("_original_forward", wrapper))  # Accelerate's name
    return inspect.unwrap(getattr(inner, "__func__", inner)) is inspect.unwrap(type(module).forward)
