"""Reading a checkpoint's file or folder, without running any code in it."""

import argparse
import datetime
import json
import pathlib
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from cl_interp.checkpoints.names import without_wrappers
from cl_interp.errors import InputError
from cl_interp.memory import is_out_of_memory

_WEIGHT_FILES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_RESAVE = "In the environment that trained it, save `torch.save(model.state_dict(), path)`."


@dataclass(frozen=True)
class Contents:
    """What a checkpoint holds. A nested entry's name is its keys, joined by dots."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    """Everything else, such as the training arguments."""
    containers: set[str] = field(default_factory=set)
    """The prefix that each nested dict gave its entries."""

    def container_of(self, name: str) -> str:
        """The prefix of the innermost dict that holds `name`."""
        return max((c for c in self.containers if name.startswith(c)), key=len, default="")


def read_contents(path: Path) -> Contents:
    """The tensors of a file or folder, memory-mapped where its format allows."""
    contents = contents_of(*map(_load, weight_files(path)))
    if not contents.tensors:
        raise InputError(f"{path} holds no named tensors. {_RESAVE}")
    return contents


def read_tensor(path: Path) -> Tensor:
    """The one array in a file."""
    saved = _load(path)
    if isinstance(saved, Tensor | np.ndarray):
        return torch.as_tensor(saved).detach()
    if len(tensors := contents_of(saved).tensors) != 1:
        raise InputError(f"{path} must hold one array, and holds {len(tensors)}.")
    return next(iter(tensors.values()))


def contents_of(*saved: Any) -> Contents:
    """The entries of state dicts, however they are nested, without the prefixes of wrappers."""
    found = Contents()
    for item in saved:
        _flatten(item, "", found)
    tensors = {
        name: found.tensors[saved] for name, saved in without_wrappers(found.tensors).items()
    }
    return Contents(tensors, found.values, set(without_wrappers(found.containers)))


def weight_files(path: Path) -> list[Path]:
    """The file itself, or the files that hold the weights of a Hugging Face or PEFT folder."""
    if not path.is_dir():
        return [path]
    file = next((path / name for name in _WEIGHT_FILES if (path / name).is_file()), None)
    if file is None:
        raise InputError(
            f"{path} is a folder without model.safetensors or adapter_model.safetensors. Name "
            "the checkpoint files themselves, or folders written by `save_pretrained`."
        )
    if file.suffix != ".json":
        return [file]
    return [path / name for name in sorted(set(read_json(file).get("weight_map", {}).values()))]


def read_json(file: Path) -> dict[str, Any]:
    """A configuration file."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read ({error}). Copy or save it again.") from error


def _load(file: Path) -> Any:
    try:
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        if file.suffix.lower() == ".npz":
            return {name: torch.from_numpy(array) for name, array in np.load(file).items()}
        if file.suffix.lower() == ".npy":
            return torch.from_numpy(np.load(file))
        allowed = torch.serialization.get_safe_globals()
        extra = [entry for entry in _harmless() if entry not in allowed]
        with torch.serialization.safe_globals(extra), warnings.catch_warnings(action="ignore"):
            return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{file} {_why_refused(error)} {_RESAVE}") from error


def _why_refused(error: Exception) -> str:
    if found := re.search(r"GLOBAL (\S+)", str(error)):
        return f"holds a pickled Python object ({found[1]}), and loading that could run code."
    if "Unsupported operand 149" in str(error):
        return "was saved with `pickle_protocol` 4 or 5, which torch cannot load as weights only."
    if "not in the zipfile format" in str(error):
        return "is damaged, or is not in the zip format of torch 1.6 and later, and so is unsafe."
    if "TorchScript" in str(error):
        return "is a TorchScript program, which is code."
    if isinstance(error, pickle.UnpicklingError | EOFError):
        return "is damaged, or is a pickle that cannot be loaded safely as weights only."
    return f"is damaged or is not a checkpoint ({type(error).__name__}: {error!s:.160})."


def _harmless() -> list[Any]:
    """Plain data that training scripts save beside the weights."""
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDUSO"}
    # NumPy 2 and Python 3.13 moved these, and files name them by their old or new homes.
    moved = [
        (getattr(np._core.multiarray, name), f"numpy.{core}.multiarray.{name}")  # type: ignore[attr-defined]
        for name in ("scalar", "_reconstruct")
        for core in ("core", "_core")
    ] + [
        (getattr(pathlib, f"Pure{system}Path"), f"{module}.{pure}{system}Path")
        for system in ("Posix", "Windows")
        for pure in ("", "Pure")
        for module in ("pathlib", "pathlib._local")
    ]
    times = [datetime.datetime, datetime.date, datetime.timedelta, datetime.timezone]
    plain = [argparse.Namespace, types.SimpleNamespace, dict, list, int, float, range, bytes]
    # torch fills only plain dicts and lists.
    containers = [(_plain_dict, "collections.defaultdict"), (_plain_list, "collections.deque")]
    return [
        *plain,
        *containers,
        frozenset,
        torch.torch_version.TorchVersion,
        np.ndarray,
        np.dtype,
        *dtypes,
        *moved,
        *times,
    ]


def _plain_dict(*_: Any) -> dict:
    return {}


def _plain_list(items: Any = (), *_: Any) -> list:
    return list(items)


def _flatten(item: Any, prefix: str, found: Contents) -> None:
    if isinstance(item, argparse.Namespace | types.SimpleNamespace):
        item = vars(item)
    if isinstance(item, list | tuple) and any(isinstance(x, Mapping | Tensor) for x in item):
        item = dict(enumerate(item))
    name = prefix.removesuffix(".")
    if isinstance(item, Tensor) and name:
        found.tensors[name] = item.detach()
    elif isinstance(item, Mapping) and not name.endswith("_extra_state") and len(name) < 1000:
        found.containers.add(prefix)
        for key, value in item.items():
            _flatten(value, f"{prefix}{key}.", found)
    else:
        found.values[name] = item
