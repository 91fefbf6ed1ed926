"""A study of arrays: features, logits and labels that were saved where the models run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from cl_interp.checkpoints.arrays import SPLITS, ArrayCheckpoint, read_arrays
from cl_interp.data.examples import Batch, Examples
from cl_interp.errors import InputError
from cl_interp.keys import key_of
from cl_interp.models.sites import FEATURES
from cl_interp.study.study import Study, Task

_NEED_THE_NETWORK = ("ftle", "ntk")


class _Rows(Examples):
    """Examples whose input is their own number, which an `ArrayCheckpoint` looks up."""

    def __init__(
        self, ids: Int[Tensor, " row"], labels: Tensor, offset: int, images: Tensor | None
    ) -> None:
        self.ids, self._labels, self._offset, self._images = ids, labels, offset, images

    def read(self, rows: Sequence[int]) -> Batch:
        ids = self.ids[list(rows)]
        return Batch(self._offset + ids[:, None], self._labels[ids].long())

    def key(self, rows: Sequence[int]) -> str:
        images = None if self._images is None else self._images[self.ids[list(rows)]]
        return key_of(self.read(rows), images)

    def pictures(self, rows: Sequence[int], inputs: Tensor) -> Tensor | None:
        if self._images is None:
            return None
        images = self._images[self.ids[list(rows)]]
        return images / 255 if images.dtype == torch.uint8 else self.colours(images.float())


def array_study(
    files: Sequence[str | Path],
    tasks: Sequence[Sequence[int | str]] | int,
    *,
    scenario: str,
    initial: str | Path | None = None,
    class_names: Mapping[int, str] | Sequence[str] = (),
    **settings: Any,
) -> Study:
    """The study of one file of arrays for each task. docs/arrays.md has their names.

    `tasks` lists each task's labels, or counts equal tasks. `settings` are fields of `Study`.
    """
    paths = [Path(file) for file in files]
    _require_possible(settings)
    arrays = _shared_arrays([*paths, *([Path(initial)] if initial else [])])
    names = class_names if isinstance(class_names, Mapping) else dict(enumerate(class_names))
    images = _images(arrays)

    def examples(task: int, classes: list[int], split: str) -> _Rows:
        labels = arrays[f"{split}_labels"]
        wanted = torch.isin(labels, torch.tensor(classes))
        if (owners := arrays.get(f"{split}_tasks")) is not None:
            wanted &= owners.flatten() == task
        elif scenario == "domain":
            raise InputError(f"Domains share their labels, so the arrays need '{split}_tasks'.")
        if absent := set(classes) - set(labels[wanted].tolist()):
            raise InputError(
                f"Class {min(absent)} of task {task} is not in '{split}_labels'. Save the images "
                "of every task at every checkpoint, also of the tasks that are still to come."
            )
        is_test = split == "test"
        offset = len(arrays["train_labels"]) if is_test else 0
        return _Rows(wanted.nonzero()[:, 0], labels, offset, images if is_test else None)

    listed = _classes(tasks, arrays["test_labels"].long().unique().tolist(), names, scenario)
    return Study(
        scenario=scenario,
        tasks=[
            Task(examples(task, own, "train"), examples(task, own, "test"), own)
            for task, own in enumerate(listed)
        ],
        checkpoints=[ArrayCheckpoint(x, task=task, name=x.name) for task, x in enumerate(paths)],
        initial=ArrayCheckpoint(Path(initial), task=-1, name=Path(initial).name)
        if initial
        else None,
        head="head",
        class_names=names,
        preprocessing="The features and logits were saved as arrays where the models ran.",
        **settings,
    )


def _require_possible(settings: dict[str, Any]) -> None:
    if others := set(settings.get("sites", ())) - {FEATURES}:
        raise InputError(f'Arrays have the one site "{FEATURES}", and no {min(others)!r}.')
    for analysis in settings.get("analyses", ()):
        if (name := getattr(analysis, "name", analysis)) in _NEED_THE_NETWORK:
            raise InputError(f"The analysis {name!r} needs the network, which arrays do not hold.")


def _shared_arrays(paths: Sequence[Path]) -> dict[str, Tensor]:
    """The labels, tasks and images, which any one file may hold and all must agree on."""
    shared: dict[str, Tensor] = {}
    names = [f"{split}_{kind}" for split in SPLITS for kind in ("labels", "tasks", "images")]
    for path in paths:
        for name, array in read_arrays(path).items():
            if name in names and not torch.equal(shared.setdefault(name, array), array):
                raise InputError(
                    f"{name!r} differs between {paths[0].name} and {path.name}. Every file needs "
                    "the same images in the same order: those of all tasks, not shuffled."
                )
            if name in names and len(array) != len(
                shared.get(f"{name.split('_')[0]}_labels", array)
            ):
                raise InputError(f"In {path.name}, {name!r} does not have a row for each label.")
    return shared


def _images(arrays: dict[str, Tensor]) -> Tensor | None:
    """The test images, with their colours first."""
    if (images := arrays.get("test_images")) is None:
        return None
    images = images[:, None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[1] not in (1, 3):
        images = images.movedim(-1, 1)
    if (
        images.ndim != 4
        or images.shape[1] not in (1, 3)
        or len(images) != len(arrays["test_labels"])
    ):
        raise InputError(
            f"'test_images' has shape {tuple(arrays['test_images'].shape)}. Give a greyscale or "
            "RGB image for each test label."
        )
    return images


def _classes(
    tasks: Sequence[Sequence[int | str]] | int,
    labels: list[int],
    names: Mapping[int, str],
    scenario: str,
) -> list[list[int]]:
    if isinstance(tasks, int):
        if scenario == "domain":
            return [labels] * tasks
        if len(labels) % tasks:
            raise InputError(f"{len(labels)} classes do not make {tasks} equal tasks. List them.")
        return torch.tensor(labels).view(tasks, -1).tolist()
    by_name = {name.casefold(): label for label, name in names.items()}
    for name in (x for own in tasks for x in own if isinstance(x, str)):
        if name.casefold() not in by_name:
            raise InputError(f"`tasks` has {name!r}, which is not among the `class_names`.")
    return [[by_name[x.casefold()] if isinstance(x, str) else x for x in own] for own in tasks]
