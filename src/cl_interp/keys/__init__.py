"""The one rule for cache keys: a result's key is a hash of all the values and code behind it.

Values count by their content, and code by what it does. Names, memory addresses, comments and
docstrings do not count.
"""

import hashlib
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from pickle import PickleError
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from pydantic import BaseModel

from cl_interp.keys.code import class_parts, function_parts, module_sources

_LITERALS = (type(None), bool, int, float, complex, str)


def key_of(*parts: Any) -> str:
    """The key of any values: tensors, tables, settings, modules, functions and classes.

    An object can say which of its state counts with a method `key_parts()`.
    """
    return _Hasher(with_code=True).key(parts)


def settings_key(*parts: Any) -> str:
    """As `key_of`, but blind to functions and classes. It names a job; it cannot tell whether the
    job's result is current."""
    return _Hasher(with_code=False).key(parts)


def code_key(module: str) -> str:
    """The key of a module's code, and of all the code that it imports but for installed libraries.
    A stage passes its own `__name__`, so that its results last as long as its method."""
    return key_of(module_sources(module))


def file_key(path: Path) -> str:
    """The key of a file's bytes, or of the names and bytes of all files in a folder."""
    if path.is_dir():
        files = (file for file in path.rglob("*") if file.is_file())
        return key_of({file.relative_to(path).as_posix(): file_key(file) for file in files})
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


class _Hasher:
    """The bytes that stand for tensors, text and lists are part of the store's format: every
    shard's checksum is made of them."""

    def __init__(self, with_code: bool) -> None:
        self._with_code = with_code
        self._digest = xxhash.xxh3_128()
        self._seen: dict[int, tuple[int, Any]] = {}

    def key(self, value: Any) -> str:
        self._add(value)
        return self._digest.hexdigest()

    def _add(self, value: Any) -> None:
        if type(value) in _LITERALS:
            self._add(f"{value!r}".encode())  # Python's literal for it, which loses nothing
        elif isinstance(value, bytes):
            self._digest.update(f"bytes{len(value)}".encode())
            self._digest.update(value)
        elif isinstance(value, torch.Tensor):
            self._digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
            flat = value.detach().cpu().to_dense().contiguous().view(-1)
            self._digest.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            content = value.tolist() if value.dtype.hasobject else value.tobytes()
            self._add([value.dtype.str, value.shape, content])
        elif isinstance(value, Mapping):
            names = {name if isinstance(name, str) else key_of(name): name for name in value}
            self._digest.update(b"dict")
            self._add([(text, value[names[text]]) for text in sorted(names)])
        elif isinstance(value, Set):
            self._digest.update(b"set")
            self._add(sorted(map(key_of, value)))
        elif isinstance(value, list | tuple):
            self._digest.update(f"list{len(value)}".encode())
            for item in value:
                self._add(item)
        elif id(value) in self._seen:  # Objects and functions may refer to each other.
            self._add(["as before", self._seen[id(value)][0]])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add(self._parts(value))

    def _parts(self, value: Any) -> Any:
        """The values that make an object what it is."""
        if isinstance(value, FunctionType | BuiltinFunctionType):
            return function_parts(value) if self._with_code else None
        if isinstance(value, type):
            return class_parts(value) if self._with_code else None
        if isinstance(value, ModuleType):
            return module_sources(value.__name__) if self._with_code else None
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if hasattr(type(value), "key_parts"):
            return [type(value), value.key_parts()]
        if isinstance(value, torch.nn.Module):
            return _module_parts(value)
        if is_dataclass(value):
            return [type(value), [getattr(value, field.name, None) for field in fields(value)]]
        if isinstance(value, BaseModel):
            return dict(value)
        try:
            state = value.__reduce_ex__(2)  # All that `copy.deepcopy` would need to make its twin.
        except (TypeError, RuntimeError, PickleError):  # A lock or an open file: no setting.
            return [type(value)]
        return (
            [state]
            if isinstance(state, str)
            else [*state[:3], *(list(x or ()) for x in state[3:5])]
        )


def _module_parts(module: torch.nn.Module) -> list[Any]:
    public = {name: x for name, x in vars(module).items() if name[0] != "_" and name != "training"}
    weights = [(name, x, x.requires_grad) for name, x in module.named_parameters(recurse=False)]
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [type(module), public, weights, module._buffers, list(module._modules.items()), hooks]
