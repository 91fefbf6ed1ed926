"""Finding the tensor in what a module returns."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cl_interp.errors import InputError

_LOGIT_KEYS = ("logits", "logit", "output", "outputs", "out", "scores", "pred")
_ACTIVATION_KEYS = ("features", "last_hidden_state", "logits")


def logits_of(output: Any) -> Tensor:
    """The logits in a model's output: a tensor, a dict, or a list with a tensor for each head.

    A tuple is taken for logits followed by something else, such as features.
    """
    if isinstance(output, Tensor) and output.ndim == 2:
        return output
    if isinstance(output, Mapping):
        keys = [key for key in _LOGIT_KEYS if key in output] or list(output)
        if keys and (keys[0] in _LOGIT_KEYS or len(keys) == 1):
            return logits_of(output[keys[0]])
        raise InputError(f"The model returns a dict of {keys}. Put its logits under 'logits'.")
    if isinstance(output, list) and output:
        return torch.cat([logits_of(head) for head in output], dim=1)
    if isinstance(output, tuple) and output:
        return logits_of(output[0])
    found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
    raise InputError(f"The model must return logits of shape (images, classes), not {found}.")


def slot_of(value: Any) -> Any:
    """The index or key of the activation in a tuple, list or dict; None if there is no tensor."""
    if isinstance(value, Mapping):
        slots = [*(key for key in _ACTIVATION_KEYS if key in value), *value]
    else:
        slots = list(range(len(value))) if isinstance(value, tuple | list) else []
    return next((slot for slot in slots if isinstance(value[slot], Tensor)), None)


def replaced(value: Any, slot: Any, tensor: Tensor) -> Any:
    """A copy of a tuple, list or dict with another tensor in one slot."""
    if isinstance(value, tuple):
        items = [*value[:slot], tensor, *value[slot + 1 :]]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    value = copy.copy(value)
    value[slot] = tensor
    return value
