"""The weights by which a model chooses among its prompts or adapters."""

import re
from collections.abc import Sequence

from torch import nn

from cl_interp.checkpoints.names import is_matched
from cl_interp.errors import InputError, suggest

_USUAL_KEYS = re.compile(
    r"(prompt|adapter|lora|expert|task|pool)s?[._]keys?(\.\d+)?$|(^|\.)(e_[ka]_\d+|keys(\.\d+)?)$"
)
"""As in L2P, DualPrompt, CODA-Prompt and their descendants. Attention's `key.weight` is none."""


def prompt_keys(model: nn.Module, patterns: Sequence[str] | None) -> list[str]:
    """The names of the weights that match these patterns, or else that have the usual names."""
    names = list(model.state_dict())
    if patterns is None:
        return [name for name in names if _USUAL_KEYS.search(name.lower())]
    for pattern in patterns:
        if not any(is_matched(name, [pattern]) for name in names):
            raise InputError(f"`prompt_keys`: no weight is {pattern!r}. {suggest(pattern, names)}")
    return [name for name in names if is_matched(name, patterns)]
