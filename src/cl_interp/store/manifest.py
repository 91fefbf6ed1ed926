"""The manifest: what a store holds, and in which shards."""

import json
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from cl_interp.errors import InputError
from cl_interp.study.dictionary import DictionarySettings
from cl_interp.study.layout import Layout, Scenario, Split

FORMAT = 1
MANIFEST = "store/manifest.json"
SHARDS = "store/shards"
LOGITS = "#logits"
ROWS = "#rows"


class SiteInfo(BaseModel, frozen=True):
    """The shape of a site's activations for one image."""

    positions: int
    width: int
    grid: tuple[int, int] | None
    """The rows and columns of the image that the last positions cover."""
    cuts: bool
    """Whether the logits follow from this site alone."""


class CheckpointInfo(BaseModel, frozen=True):
    """One checkpoint. `head` is the shard that holds its head, if that is affine or cosine."""

    name: str
    key: str
    head: str | None
    notes: list[str]


class Manifest(BaseModel, frozen=True):
    """Everything that the stages after recording need to know of a study."""

    format: int = FORMAT
    scenario: Scenario
    classes: tuple[tuple[int, ...], ...]
    names: dict[int, str]
    outputs: Literal["learned", "labels"] | tuple[int, ...]
    seed: int
    tokens: str | int
    dictionary: DictionarySettings
    pairs: list[tuple[int, int]]
    analyses: list[str]
    replay: list[list[int]] | None
    preprocessing: str
    sites: dict[str, SiteInfo]
    """Every recorded site, "features" among them."""
    studied: list[str]
    """The sites that get dictionaries."""
    checkpoints: dict[int, CheckpointInfo]
    shards: dict[str, list[str]]
    """The keys of each entry's shards, in row order."""

    @cached_property
    def layout(self) -> Layout:
        """Each task's classes, and the outputs that stand for them."""
        return Layout(self.scenario, self.classes, self.names, self.outputs)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """The manifest in a run's folder."""
        path = folder / MANIFEST
        if not path.is_file():
            raise InputError(f"{folder} holds no recorded study: there is no {MANIFEST} in it.")
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                raise InputError(f"{path} is from a newer cl-interp. Upgrade to open it.")
            # Release 0.1.0 had one setting for dictionaries, at the top level.
            content.setdefault("dictionary", {"latents": content.get("latents")})
            return cls.model_validate(content)
        except (ValidationError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged. Run the study again to repair it.") from error


def entry(task: int, split: Split, what: str = ROWS, checkpoint: int | None = None) -> str:
    """The name in `Manifest.shards` of a split's rows, or of a checkpoint's view of them."""
    return f"{task}/{split}/{what}" + ("" if checkpoint is None else f"/{checkpoint}")
