"""Content keys: short strings that change whenever what they describe changes."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash


def key_of(*parts: Any) -> str:
    """The key of tensors, bytes, and plain values, nested in lists and dicts."""
    digest = xxhash.xxh3_128()

    def add(part: Any) -> None:
        if isinstance(part, torch.Tensor):
            digest.update(f"{part.dtype}{tuple(part.shape)}".encode())
            digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(part, np.ndarray):
            add(
                [
                    part.dtype.str,
                    part.shape,
                    part.tolist() if part.dtype.hasobject else part.tobytes(),
                ]
            )
        elif isinstance(part, bytes):
            digest.update(f"bytes{len(part)}".encode())
            digest.update(part)
        elif isinstance(part, Mapping):
            add([(str(name), part[name]) for name in sorted(part, key=str)])
        elif isinstance(part, list | tuple):
            digest.update(f"list{len(part)}".encode())
            for item in part:
                add(item)
        else:
            add(repr(part).encode())

    add(parts)
    return digest.hexdigest()


def file_key(path: Path) -> str:
    """The key of a file's bytes, or of the names and bytes of all files in a folder."""
    if path.is_dir():
        files = (file for file in path.rglob("*") if file.is_file())
        return key_of({file.relative_to(path).as_posix(): file_key(file) for file in files})
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


@cache
def source_key(folder: Path) -> str:
    """The key of the Python source in a package: results last only as long as their method."""
    return key_of(sorted(file.read_bytes() for file in folder.rglob("*.py")))
