"""The networks of a study file: how they are built, their files, and their tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cl_interp.checkpoints.architecture import Architecture
from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.checkpoints.saved import PretrainedCheckpoint, SavedCheckpoint
from cl_interp.checkpoints.series import find_checkpoint, find_series, find_steps
from cl_interp.checkpoints.tokenizers import shared_tokenizer
from cl_interp.data.examples import IMAGE, TEXT, TOKEN
from cl_interp.data.source import short_name
from cl_interp.errors import InputError
from cl_interp.study.schema import CheckpointsFile, CorpusFile

PRETRAINED = "pretrained"


@dataclass(frozen=True)
class Networks:
    """What a study file says of its checkpoints. No model is built."""

    table: CheckpointsFile
    folder: Path
    architecture: Architecture
    series: Sequence[Path]
    """Each task's last checkpoint."""
    initial_file: Path | None

    @classmethod
    def of(cls, table: CheckpointsFile, folder: Path, tasks: int) -> "Networks":
        """Find the files."""
        published = table.initial == PRETRAINED and not (folder / PRETRAINED).exists()
        initial = (
            find_checkpoint(table.initial, folder) if table.initial and not published else None
        )
        series, model = find_series(table.checkpoints, folder, tasks, initial), table.model
        architecture = Architecture.named(
            folder, series[0], timm=model.timm, hf=model.hf, factory=model.factory, args=model.args
        )
        architecture = replace(architecture, reads=_reads(table, architecture, series[0]))
        return cls(table, folder, architecture, series, initial)

    @property
    def name(self) -> str | None:
        """What the report calls the model, if that is known before it is built."""
        named = self.architecture.kind != "factory"
        return self.table.model_name or (
            short_name(self.architecture.name, self.folder) if named else None
        )

    def checkpoints(self, ignore: Sequence[str] = ()) -> list[Checkpoint]:
        """Each task's last, and any from within the tasks."""
        found = [self._saved(path, task, ignore) for task, path in enumerate(self.series)]
        if len(steps := self.table.steps) not in (0, len(self.series)):
            raise InputError(
                f"`steps` has {len(steps)} entries for {len(self.series)} tasks. Give a glob for "
                'each task, and "" for one that has none.'
            )
        for task, pattern in enumerate(steps):
            for step, path in find_steps(pattern, self.folder).items() if pattern else ():
                if path != self.series[task]:
                    found.append(replace(self._saved(path, task, ignore), step=step))
        return found

    def initial(self, ignore: Sequence[str] = ()) -> Checkpoint | None:
        """The model before the first task."""
        if self.initial_file:
            return self._saved(self.initial_file, -1, ignore)
        published = PretrainedCheckpoint(self.architecture, task=-1, name=self.architecture.name)
        return published if self.table.initial else None

    def _saved(self, path: Path, task: int, ignore: Sequence[str]) -> Checkpoint:
        return SavedCheckpoint(
            path,
            name=str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path),
            task=task,
            architecture=self.architecture,
            prefix=self.table.model.prefix,
            ignore=(*self.table.model.ignore, *ignore),
        )

    @cached_property
    def tokenizer(self) -> Any:
        """The one that all checkpoints share."""
        named = self.table.model.tokenizer
        local = named and self.folder / Path(named).expanduser()
        base = [self.architecture.name] if self.architecture.kind == "hf" else []
        models: list[Any] = [*self.series, *filter(None, [self.initial_file]), *base]
        return shared_tokenizer(models, str(local) if local and local.exists() else named)


def _reads(table: Any, architecture: Architecture, first: Path) -> str:
    """What one example is, to these networks."""
    if isinstance(table, CorpusFile):
        return TOKEN
    declared = architecture.declared_kind(first)
    if declared == TOKEN and table.tasks is None:
        raise InputError("A language model's tasks are `[[corpus]]` tables, in place of [data].")
    return TEXT if table.data.text or declared in (TEXT, TOKEN) else IMAGE
