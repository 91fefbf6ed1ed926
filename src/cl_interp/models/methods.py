"""A head that is called by a method of its own name, which no hook sees."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


def expose_method(model: nn.Module, path: str) -> None:
    """If `path` names a method of a module, such as "fc.forward_reweight", make it a module."""
    owner_path, _, name = path.rpartition(".")
    owner = dict(model.named_modules()).get(owner_path)
    if owner is not None and isinstance(method := getattr(owner, name, None), MethodType):
        vars(owner)[name] = owner._modules[name] = _Call(owner, method.__func__)


class _Call(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self._owner, self._function = [owner], function  # In a list, it is not also a child.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._owner[0], *args, **kwargs)
