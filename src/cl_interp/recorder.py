"""Recording from inside a training loop of one's own."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.checkpoints.saved import load_weights
from cl_interp.checkpoints.snapshots import copied, require_faithful
from cl_interp.data.examples import IMAGE
from cl_interp.data.randomness import random_state_kept
from cl_interp.devices import Team
from cl_interp.errors import InputError
from cl_interp.keys import key_of
from cl_interp.models.running import unwrapped
from cl_interp.pipeline import record, run
from cl_interp.result import Result
from cl_interp.store.folder import Folder
from cl_interp.study.study import Study, Task


class Recorder:
    """Call `record(model)` after each task. `out` is then a complete study of the tasks so far.

    `settings` are further fields of `Study`. Recording leaves the model and the random state as
    they were, so it does not change the training. Under data parallelism, call it on one process.
    """

    def __init__(
        self, out: str | Path, tasks: Sequence[Task], *, scenario: str, **settings: Any
    ) -> None:
        self.folder = Folder(out)
        self._whole = Study(
            scenario=scenario, tasks=tasks, checkpoints=[nn.Module] * len(tasks), **settings
        )
        self._models: list[nn.Module] = []
        self._replay: list[list[int]] = []
        self._saved_steps: dict[int, set[int]] = {}
        if isinstance(initial := self._whole.initial, nn.Module):
            self._whole = replace(self._whole, initial=copied(initial).cpu())

    @property
    def study(self) -> Study:
        """The study of the tasks recorded so far."""
        if not (count := len(self._models)):
            raise InputError("Nothing has been recorded yet: call `record(model)` after a task.")
        whole, pairs = self._whole, self._whole.pairs
        outputs = whole.outputs
        if not isinstance(outputs, str) and whole.scenario != "domain":
            outputs = outputs[: sum(map(len, whole.layout.classes[:count]))]
        tasks = [
            Task(
                whole.examples(task, "train"),
                whole.examples(task, "test"),
                whole.layout.classes[task],
            )
            for task in range(count)
        ]
        replay = self._replay if any(self._replay) else None
        if replay is None and whole.replayed:
            seen = {row for task in tasks for row in task.train.ids.tolist()}
            replay = [[row for row in rows if row in seen] for rows in whole.replayed[:count]]
        return replace(
            whole,
            tasks=tasks,
            checkpoints=[
                *(Checkpoint(model, task=task) for task, model in enumerate(self._models)),
                *(step for task in range(count) for step in self._steps(task)),
            ],
            outputs=outputs,
            pairs=pairs if isinstance(pairs, str) else [pair for pair in pairs if pair[1] < count],
            replay=replay,
            expected_accuracy=whole.expected_accuracy and whole.expected_accuracy[:count],
            check=False,  # a live model is not rebuilt, and one poor task must not end the training
        )

    def record(
        self, model: nn.Module, replayed: Sequence[int] = (), task: int | None = None
    ) -> None:
        """Save the model's weights and record it.

        `replayed` are the ids of the old rows that were replayed during this task. A restarted job
        gives `task`, and the earlier checkpoints are read back from the folder.
        """
        task = len(self._models) if task is None else task
        if not 0 <= task < len(self._whole.tasks):
            raise InputError(
                f"There is no task {task}: the recorder has {len(self._whole.tasks)} tasks."
            )
        with random_state_kept(), torch.inference_mode(False), self.folder.locked():
            del self._models[task:], self._replay[task:]
            for earlier in range(len(self._models), task):
                self._read_back(earlier, model)
            snapshot, first = copied(model), self._whole.examples(0, "test")
            if first.kind == IMAGE:
                require_faithful(snapshot, model, first.read(range(len(first))[:4]).inputs)
            self._models.append(snapshot.cpu())
            self._saved_steps.setdefault(task, set())
            self._replay.append([int(row) for row in replayed])
            try:
                self._save(self._models[task], _file(task), task, self._replay[task])
                record(self.study, self.folder.path, team=Team())
            except BaseException:  # so that the same call can be made again
                del self._models[task:], self._replay[task:]
                raise

    def record_step(self, model: nn.Module, step: int, task: int | None = None) -> None:
        """Save the model's weights in the middle of a task: by default, the one after the last
        that was recorded. They join the study when that task's `record` is called."""
        task = len(self._models) if task is None else task
        if not 0 <= task < len(self._whole.tasks) or step < 0:
            raise InputError(
                f"There is no step {step} of task {task}: the recorder has "
                f"{len(self._whole.tasks)} tasks."
            )
        with self.folder.locked():
            self._save(unwrapped(model), _file(task, str(int(step))), task)
        self._saved_steps.setdefault(task, set()).add(int(step))

    def run(self) -> Result:
        """Do the rest of the job, with the models at hand for inner sites, FTLE and NTK."""
        return run(self.study, self.folder.path, team=Team())

    def _save(self, model: nn.Module, name: str, task: int, replayed: Sequence[int] = ()) -> None:
        weights = {key: x.cpu().contiguous().clone() for key, x in model.state_dict().items()}
        metadata = {"replayed": json.dumps(replayed), "follows": self._follows(task)}
        self.folder.write(name, safetensors.torch.save(weights, metadata), keep=True)

    def _steps(self, task: int) -> Iterator[Checkpoint]:
        """The checkpoints that this run saved within a task. They stay on disk."""
        like, paths = self._models[task], list(self.folder.path.glob(_file(task, "*")))
        follows = self._follows(task) if paths else ""
        for path in paths:
            step = int(path.stem.rpartition("_")[2])
            own = self._saved_steps.get(task)
            if step in own if own is not None else _metadata(path).get("follows") == follows:
                yield Checkpoint(
                    partial(_loaded, like, path, task),
                    task=task,
                    step=step,
                    name=f"task {task}, step {step}",
                )

    def _read_back(self, task: int, like: nn.Module) -> None:
        if not (path := self.folder.path / _file(task)).exists():
            raise InputError(f"Task {task} was never recorded: there is no {path}.")
        metadata = _metadata(path)
        if metadata.get("follows", follows := self._follows(task)) != follows:
            raise InputError(
                f"Task {task} was never recorded in this run: {path} was trained from another "
                f"checkpoint of task {task - 1} than the one that is there now."
            )
        self._models.append(_loaded(like, path, task))
        self._replay.append(json.loads(metadata.get("replayed", "[]")))

    def _follows(self, task: int) -> str:
        """The key of the saved weights that a task starts from, which ties one run's files
        together."""
        return (
            key_of(safetensors.torch.load_file(self.folder.path / _file(task - 1))) if task else ""
        )


def _file(task: int, step: str = "") -> str:
    return f"checkpoints/task_{task}{step and f'_step_{step}'}.safetensors"


def _metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def _loaded(like: nn.Module, path: Path, task: int) -> nn.Module:
    return load_weights(like, path, task).model.cpu()
