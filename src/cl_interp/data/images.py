"""Decoding the cells of an image column, and encoding pictures for the report."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps
from torch import Tensor

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""What Pillow raises for a damaged image."""


def encoded(cell: Any) -> bytes:
    """The file in a cell, which holds its bytes or its path."""
    if isinstance(cell, dict):
        cell = cell["bytes"] or (cell.get("path") and _read(cell["path"]))
    if not cell:
        raise ValueError("it is empty")
    return cell


def webp(pixels: UInt8[Tensor, "colour y x"]) -> bytes:
    """A picture, or a row of pictures, as a small file."""
    image = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy())
    small = image.height <= 16  # too few pixels to lose any
    image.save(data := io.BytesIO(), "webp", quality=88, lossless=small, method=1)
    return data.getvalue()


def _read(path: str) -> bytes:
    from datasets.utils.file_utils import xopen

    with xopen(path, "rb") as file:  # It may lie in an archive.
        return file.read()


def decode(file: bytes, channels: int, exif: bool = True) -> Image.Image:
    """An upright image without alpha. Deep greyscale becomes floats on the same 0–255 scale."""
    image: Image.Image = Image.open(io.BytesIO(file))
    image.load()
    if exif and "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, np.float32)
        if image.mode == "I" and image.format == "TIFF":
            raise ValueError(
                "it is a TIFF of signed or 32-bit integers, which does not say what white is"
            )
        if values.min() < 0 or values.max() > white * (1 + 1e-3):
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, and those of a float "
                "image must lie between 0 and 1"
            )
        return Image.fromarray(values * np.float32(255 / white))
    if image.mode == "P":
        image = image.convert("RGBA")
    # Grey stays one channel here, and is repeated once for the whole batch.
    mode = "L" if channels == 1 or image.mode == "L" else "RGB"
    return image if image.mode == mode else image.convert(mode)


def has_colour(cells: Iterable[Any]) -> bool:
    """Whether any of these images is stored in colour."""
    for cell in cells:
        with suppress(*UNREADABLE):
            if Image.getmodebase(Image.open(io.BytesIO(encoded(cell))).mode) != "L":
                return True
    return False
