"""Saved tensors and their settings: one safetensors file, which appears by atomic rename."""

import json
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from crosscoders.errors import FormatError

FORMAT = 1
CROSSCODER = "crosscoder.safetensors"
TRAINING_STATE = "training-state.safetensors"
HEADER_KEY = "crosscoders"


def write(path: Path, tensors: dict[str, Tensor], settings: dict[str, Any]) -> None:
    """Write `path`. A file that is already there must be one of ours."""
    if path.exists():
        _settings(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    header = {HEADER_KEY: json.dumps({"format": FORMAT, **settings})}
    with TemporaryDirectory(dir=path.parent, prefix=".writing-") as scratch:
        draft = Path(scratch) / path.name
        # Copies, because safetensors refuses tied weights.
        # `save_file` would ignore the umask, so that no colleague could read the file.
        draft.write_bytes(
            save({name: t.contiguous().clone() for name, t in tensors.items()}, header)
        )
        draft.replace(path)


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and settings that `write` put in `path`."""
    settings = _settings(path)
    return load_file(path), settings


def _settings(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            settings = json.loads(file.metadata()[HEADER_KEY])
        version = settings.pop("format")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"{path} is damaged or was not written by `crosscoders`: use another folder."
        ) from error
    if version != FORMAT:
        raise FormatError(
            f"{path} has format {version}, and this version reads {FORMAT}: upgrade the package."
        )
    return settings


def locate(source: str | PathLike[str], **hub_options: Any) -> Path:
    """The crosscoder file in a folder, or downloaded from the repository "user/name"."""
    path = Path(source) / CROSSCODER
    if path.is_file():
        return path
    advice = "Give a folder written by `save_pretrained`, or a Hugging Face repository."
    if not isinstance(source, str) or source.count("/") != 1 or path.parent.exists():
        raise FormatError(f"There is no {path}. {advice}")

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(source, CROSSCODER, **hub_options))
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise FormatError(f"There is no {path}, here or on the Hub. {advice}") from error
