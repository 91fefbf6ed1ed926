"""Decoding the cells of an image column."""

import io
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""What Pillow raises for a damaged image."""


def encoded(cell: Any) -> bytes:
    """The file in a cell, which holds its bytes or its path."""
    if isinstance(cell, dict):
        cell = cell["bytes"] or (cell.get("path") and Path(cell["path"]).read_bytes())
    if not cell:
        raise ValueError("it is empty")
    return cell


def decode(file: bytes, channels: int) -> Image.Image:
    """An upright image without alpha. Deep greyscale becomes floats on the same 0–255 scale."""
    image = _opened(file)
    if "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        white = 1 if image.mode == "F" else 65535
        return Image.fromarray(np.asarray(image, np.float32) * np.float32(255 / white))
    if image.mode == "P":
        image = image.convert("RGBA")
    # Grey stays one channel here, and is repeated once for the whole batch.
    mode = "L" if channels == 1 or image.mode == "L" else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _opened(file: bytes) -> Image.Image:
    # Pillow takes as long to parse a small JPEG's header as to decode it, and a data set's
    # images mostly share one header.
    scan = file.find(b"\xff\xda", 0, 1024) if file.startswith(b"\xff\xd8") else -1
    if scan > 0 and (
        plain := _plain_jpeg(file[: scan + 2 + int.from_bytes(file[scan + 2 : scan + 4])])
    ):
        mode, size = plain
        return Image.frombytes(mode, size, file, "jpeg", mode, "")
    image = Image.open(io.BytesIO(file))
    image.load()
    return image


@lru_cache(maxsize=64)
def _plain_jpeg(header: bytes) -> tuple[str, tuple[int, int]] | None:
    """The mode and size in a JPEG's header, if they are all that decoding it needs."""
    with suppress(*UNREADABLE):
        image = Image.open(io.BytesIO(header))
        if image.mode in ("L", "RGB") and "exif" not in image.info:
            return image.mode, image.size
    return None


def has_colour(cells: Iterable[Any]) -> bool:
    """Whether any of these images is stored in colour."""
    for cell in cells:
        with suppress(*UNREADABLE):
            if Image.getmodebase(Image.open(io.BytesIO(encoded(cell))).mode) != "L":
                return True
    return False
