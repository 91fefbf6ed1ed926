"""Telling when a model is the same as before: by its content, and by the files that made it."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import torch

from cl_interp.keys import key_of
from cl_interp.keys.code import is_installed
from cl_interp.models.model import MAX_WIDTH, Model
from cl_interp.store.shards import Shard, Shards

_watchers: list[set[str]] = []


@torch.no_grad()
def model_key(model: Model, shards: Shards) -> str:
    """The key of a model's weights, structure and code, and of its outputs on a fixed batch."""
    inputs = model.example_inputs
    if inputs.is_floating_point():
        inputs = torch.rand(inputs[:2].shape, generator=torch.Generator().manual_seed(0)) * 4 - 2
    outputs = model.logits(inputs).float().nan_to_num(0, 0, 0).cpu()
    outputs = outputs[:, :MAX_WIDTH]
    known = key_of(model.model, model.head_paths, model.per_image, inputs)
    # Outputs differ in their last bits from machine to machine, so they are compared, not hashed.
    for variant in count():
        key = key_of(known, variant)
        seen = shards.cached(key, lambda: Shard({"outputs": outputs})).tensors["outputs"]
        if seen.shape == outputs.shape and (seen - outputs).norm() <= 1e-5 * outputs.norm():
            break
    return key


def defining_files(model: torch.nn.Module) -> set[Path]:
    """The files of a model's classes, even those of an installed library."""
    modules = {sys.modules.get(type(layer).__module__) for layer in model.modules()}
    names = (getattr(module, "__file__", None) for module in modules)
    return {Path(name) for name in names if name}


@contextmanager
def files_touched() -> Iterator[set[Path]]:
    """Fills a set with the user's files that the block opens, and all their imported modules."""
    _listen()
    opened: set[str] = set()
    _watchers.append(opened)
    touched: set[Path] = set()
    try:
        yield touched
    finally:
        _watchers.pop()
    modules = (vars(m).get("__file__") for m in list(sys.modules.values()) if inspect.ismodule(m))
    others = (str(Path(__file__).parents[1]), "/proc", "/sys")
    for name in {*opened, *filter(None, modules)}:
        theirs = not name.startswith(others) and not is_installed(name)
        if theirs and not name.endswith(".pyc") and Path(name).is_file():
            touched.add(Path(name).resolve())


@cache
def _listen() -> None:
    def hear(event: str, args: tuple) -> None:
        if _watchers and event == "open" and isinstance(args[0], str | os.PathLike):  # noqa: SIM102
            if not args[2] & (os.O_WRONLY | os.O_RDWR):
                _watchers[-1].add(os.fspath(args[0]))

    sys.addaudithook(hear)
