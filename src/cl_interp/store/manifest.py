"""The manifest: what a store holds, and in which shards."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from cl_interp.data.examples import IMAGE, TOKEN
from cl_interp.errors import InputError
from cl_interp.keys import key_of
from cl_interp.models.model import SiteInfo
from cl_interp.study.dictionary import DictionarySettings, dictionary_settings
from cl_interp.study.layout import SPLITS, Layout, Outputs, Scenario, Split
from cl_interp.study.settings import StudySettings

FORMAT = 1
MANIFEST = "store/manifest.json"
SHARDS = "store/shards"
LOGITS = "#logits"
ROWS = "#rows"
TOKENS, LOSSES, VOCABULARY = "#tokens", "#losses", "#vocabulary"


class CheckpointInfo(BaseModel, frozen=True):
    """One checkpoint. `head` is the shard that holds its head, if that is affine or cosine."""

    name: str
    key: str
    head: str | None
    notes: list[str]
    task: int | None = None
    """None means that its id is its task."""
    step: int | None = None
    head_paths: list[str] = []
    """The modules whose input is "features"."""
    kind: str = ""
    """The name of the model's class."""
    widths: dict[str, int] = {}
    """Its own width at each site."""
    unused_head: str | None = None
    """The shard that holds the saved head, where a classifier takes its place."""
    per_image: bool = False
    """Whether its logits depend on the batch, so that each image was run alone."""
    told_task: bool = False
    """Whether its `forward` is told each image's task."""
    prompt_keys: list[str] = []
    """The weights by which it chooses among prompts."""
    outputs: int | None = None
    """A language model's number of outputs."""


class BatchedAccuracy(BaseModel, frozen=True):
    """The accuracy matrix of models that depend on their batch, in the framework's batches."""

    batch_size: int
    accuracy: list[list[float | None]]


@dataclass(frozen=True, kw_only=True)
class Manifest(StudySettings):
    """A study's settings, with `sites`, `pairs`, `analyses` and `precision` spelled out, and what
    was recorded."""

    format: int = FORMAT
    scenario: Scenario
    classes: tuple[tuple[int, ...], ...]
    names: dict[int, str]
    outputs: Outputs
    kind: str = IMAGE
    """What one example is."""
    classifier: str = "head"
    precision: str = "float32"
    dictionary: DictionarySettings = field(default_factory=lambda: dictionary_settings({}))
    pairs: list[tuple[int, int]] = field(default_factory=list)
    analyses: list[str] = field(default_factory=list)
    analysis_settings: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """The settings of each built-in analysis, by its name; None for one of the user's."""
    replay: list[list[int]] | None
    preprocessing: str
    sites: dict[str, SiteInfo] = field(default_factory=dict)  # type: ignore[assignment]
    """Every recorded site, "features" among them, at its widest."""
    studied: list[str]
    """The sites that get dictionaries."""
    checkpoints: dict[int, CheckpointInfo]
    has_initial_data: bool = False
    batched: BatchedAccuracy | None = None
    shards: dict[str, list[str]]
    """The keys of each entry's shards, in row order."""

    @cached_property
    def layout(self) -> Layout:
        """Each task's classes, and the outputs that stand for them."""
        tasks = {id: x.task for id, x in self.checkpoints.items() if x.task is not None}
        vocabulary = min(x.outputs or 0 for x in self.checkpoints.values())
        return Layout(self.scenario, self.classes, self.names, self.outputs, tasks, vocabulary)

    @cached_property
    def distinct_tasks(self) -> list[int]:
        """The tasks whose images no earlier task has."""
        rows = {
            task: tuple(key for split in SPLITS for key in self.shards.get(entry(task, split), ()))
            for task in self.layout.tasks
        }
        return sorted({keys: task for task, keys in reversed(rows.items())}.values())

    @property
    def is_one_data_set(self) -> bool:
        """Whether several models are compared on the same data, and not on a sequence of tasks."""
        return len(self.classes) > 1 and self.distinct_tasks == [0]

    @property
    def inapplicable(self) -> dict[str, str]:
        """The built-in analyses that were asked for but do not apply, each with what it needs."""
        ours = [name for name in self.analyses if self.analysis_settings.get(name) is not None]
        if self.kind == TOKEN:
            return dict.fromkeys(ours, "classes")
        derivatives = [name for name in ours if name in ("ftle", "ntk") and self.kind != IMAGE]
        return dict.fromkeys(derivatives, "inputs that are real numbers")

    @cached_property
    def in_order(self) -> list[int]:
        """The ids of all checkpoints but the initial one, in the order of training."""
        trained = (id for id in self.checkpoints if id >= 0)
        return sorted(trained, key=lambda id: (self.layout.task_of(id), id < len(self.classes), id))

    def later(self, task: int) -> int:
        """The latest checkpoint that a task's own is compared with, or else the last."""
        compared = [after for before, after in self.pairs if before == task]
        return max(compared, default=self.layout.tasks[-1])

    @cached_property
    def key(self) -> str:
        """Changes with all but the analyses, the depth, the checks, the hardware and the names of
        things."""
        left_out = {
            "analyses",
            "analysis_settings",
            "batch_size",
            "check",
            "depth",
            "device",
            "checkpoints",
            "title",
            "model_name",
            "data_name",
        }
        models = [(id, x.key, x.task, x.step) for id, x in self.checkpoints.items()]
        return key_of(_JSON.dump_python(self, exclude=left_out), models)

    def to_json(self) -> bytes:
        """The content of the manifest's file."""
        return _JSON.dump_json(self, indent=1)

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
            return _JSON.validate_python(content)
        except (ValidationError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged. Run the study again to repair it.") from error


_JSON = TypeAdapter(Manifest)


def entry(task: int, split: Split, what: str = ROWS, checkpoint: int | None = None) -> str:
    """The name in `Manifest.shards` of a split's rows, or of a checkpoint's view of them."""
    name = f"{task}/{split}/{what}"
    return name if checkpoint is None else f"{name}/{checkpoint}"
