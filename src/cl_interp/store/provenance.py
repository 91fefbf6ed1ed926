"""Telling when a model is the same as before: by its content, and by the files that made it."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import torch

from cl_interp.keys import key_of
from cl_interp.models.network import Network
from cl_interp.store.shards import Shard, Shards

_watchers: list[set[str]] = []


@torch.no_grad()
def model_key(network: Network, shards: Shards) -> str:
    """The key of a model's weights, structure and source, and of its outputs on a fixed batch."""
    model, probe = network.model, network.probe
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    sources = sorted(map(_source, _classes(model)))
    structure = [(path, type(m).__name__, _settings(m)) for path, m in model.named_modules()]
    if probe.is_floating_point():
        probe = torch.rand(probe[:2].shape, generator=torch.Generator().manual_seed(0)) * 4 - 2
    outputs = network.logits(probe).float().nan_to_num(0, 0, 0).cpu()
    known = key_of(tensors, sources, structure, network.head_paths, probe)
    # Outputs differ in their last bits from machine to machine, so they are compared, not hashed.
    for variant in count():
        key = key_of(known, variant)
        seen = shards.cached(key, lambda: Shard({"outputs": outputs})).tensors["outputs"]
        if seen.shape == outputs.shape and (seen - outputs).norm() <= 1e-5 * outputs.norm():
            break
    return key


def defining_files(model: torch.nn.Module) -> set[Path]:
    """The files of a model's classes, even those of an installed library."""
    names = (
        getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in _classes(model)
    )
    return {Path(name) for name in names if name}


def _classes(model: torch.nn.Module) -> set[type]:
    return {type(module) for module in model.modules()}


def _settings(module: torch.nn.Module) -> dict[str, object]:
    plain = bool | int | float | str
    return {k: v for k, v in vars(module).items() if isinstance(v, plain) and k[0] != "_"}


@cache
def _source(kind: type) -> str:
    try:
        return "".join(inspect.getsource(f) for f in vars(kind).values() if inspect.isfunction(f))
    except (OSError, TypeError):  # defined at a prompt
        return kind.__qualname__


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
    libraries = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "/proc", "/sys")
    for name in {*opened, *filter(None, modules)}:
        theirs = not name.startswith(libraries) and "-packages" not in name
        if theirs and not name.endswith(".pyc") and Path(name).is_file():
            touched.add(Path(name).resolve())


@cache
def _listen() -> None:
    def hear(event: str, args: tuple) -> None:
        if _watchers and event == "open" and isinstance(args[0], str | os.PathLike):  # noqa: SIM102
            if not args[2] & (os.O_WRONLY | os.O_RDWR):
                _watchers[-1].add(os.fspath(args[0]))

    sys.addaudithook(hear)
