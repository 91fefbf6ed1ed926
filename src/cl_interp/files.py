"""Writing files: whole or not at all, and as strict JSON."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".cl-interp-partial"


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A temporary path beside `path`, renamed to it if the block succeeds.

    A `durable` file also survives a power cut; one that can be checked and remade need not.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def strict_json(value: Any) -> str:
    """JSON with null for NaN and the infinities."""
    loose = json.dumps(value, default=lambda array: array.tolist())
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=1) + "\n"


def write_file(path: Path, content: bytes | str) -> None:
    """Write bytes or UTF-8 text. A file that already holds them is left untouched."""
    write_files({path: content.encode() if isinstance(content, str) else content})


def write_files(contents: Mapping[Path, bytes]) -> None:
    """As `write_file`. None replaces an older one until all are on the disk."""
    with ExitStack() as stack:
        for path, data in contents.items():
            if not (
                path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
            ):
                stack.enter_context(replacing(path)).write_bytes(data)
