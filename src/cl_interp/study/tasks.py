"""Turning a study file's `tasks` and `[data]` into each task's training and test examples."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from cl_interp.checkpoints.architecture import Architecture
from cl_interp.checkpoints.tokenizers import longest_input
from cl_interp.data.columns import Categories, Columns
from cl_interp.data.examples import Examples
from cl_interp.data.sampling import balanced_sample, held_out
from cl_interp.data.source import Source, open_source
from cl_interp.data.table import TableExamples
from cl_interp.data.text import TextExamples, Texts
from cl_interp.errors import InputError
from cl_interp.study.inputs import choose_preprocessing
from cl_interp.study.schema import StudyFile
from cl_interp.study.study import MAX_TASKS, Task
from cl_interp.study.text import CLASSIFIER_WINDOW, window_of

_HOLDOUT = 0.2
PREPARATION = {"mean", "std", "size", "resize", "interpolation", "exif", "channels"}


def count_tasks(table: StudyFile) -> int:
    """How many tasks the file has, which is known before any data is read."""
    tasks, domains = table.tasks, table.data.domains
    if tasks is None and domains is None:
        raise InputError("`tasks` is missing. List each task's classes: [[0, 1], [2, 3]].")
    count = tasks if isinstance(tasks, int) else len(tasks if tasks is not None else domains or ())
    if not 1 <= count <= MAX_TASKS:
        raise InputError(f"A study has 1 to {MAX_TASKS} tasks, not {count}.")
    if domains is not None and len(domains) != count:
        raise InputError(f"There are {len(domains)} `domains` for {count} tasks. Give one each.")
    return count


def read_tasks(
    table: StudyFile,
    architecture: Architecture,
    folder: Path,
    replay: list[Any] | None,
    tokenizer: Any = None,
) -> tuple[list[Task], dict[int, str], str]:
    """The tasks, the name of each label, and how the inputs were chosen and prepared. They are
    texts if there is a `tokenizer`."""
    data = table.data
    source = open_source(data.source, folder, data.config, domains=data.domains is not None)
    if tokenizer is None:
        columns = Columns.find(source, data.image, data.label)
        steps = choose_preprocessing(data, architecture, source, columns, folder)
        said, by_task = steps.describe(), steps.depends_on_task
    else:
        if for_images := data.model_fields_set & {*PREPARATION, "image", "transform"}:
            raise InputError(f"`{min(for_images)}` is for images, and the model reads text.")
        columns = Columns.find(source, data.text, data.label, of_text=True)
        window = window_of(tokenizer, data.window, longest_input(architecture), CLASSIFIER_WINDOW)
        said, by_task = f"Texts are cut at {window} tokens.", False

    def examples(
        task: int, split: str, rows: np.ndarray, labels: Tensor, uncapped: int
    ) -> Examples:
        dataset = source.splits[split].select_columns([columns.inputs])
        name = f"the {split!r} split of {source.name}"
        if tokenizer is not None:
            texts = Texts(dataset, rows, columns.inputs, name=name)
            return TextExamples(texts, labels, tokenizer, window, uncapped)
        return TableExamples(
            dataset, torch.from_numpy(rows), labels, steps.for_task(task), name, uncapped
        )

    tasks, names, selection = _choose_rows(table, source, columns, examples, by_task, replay)
    return tasks, names, f"{said} {selection}".strip()


def _choose_rows(
    table: StudyFile,
    source: Source,
    columns: Columns,
    examples_of: Callable[..., Examples],
    prepared_by_task: bool,
    replay: list[Any] | None,
) -> tuple[list[Task], dict[int, str], str]:
    """The tasks, the name of each label, and a sentence on where the test examples came from."""
    data = table.data
    train = source.train_split(data.train_split)
    test = None if data.holdout else source.test_split(data.test_split, train, columns.label)
    split_of = {"train": train, "test": test or train}
    labels = Categories.read(source, columns.label, "class")
    replayed = _replayed(replay or [], len(labels.codes[train]))
    pools = {role: np.ones(len(labels.codes[split]), bool) for role, split in split_of.items()}
    sentence = f"Test examples are from the {test!r} split."
    if test is None:
        fraction = data.holdout or _HOLDOUT
        pools["test"] = held_out(labels.codes[train], fraction, table.seed, never=replayed)
        pools["train"] = ~pools["test"]
        sentence = (
            f"Test examples are {fraction:.0%} of each class of the {train!r} split, held out with "
            f"seed {table.seed}; the checkpoints may have been trained on them."
        )
    for split in dict.fromkeys(split_of.values()):
        if count := int((labels.codes[split] < 0).sum()):
            sentence += f" {count:,} row(s) of the {split!r} split have no label, and are left out."
    domains = None
    if data.domains is not None:
        domains = Categories.read(source, source.column(data.domain or "domain"), "domain")
        domains.require_one_spelling({domains.code(x) for own in data.domains for x in own}, True)
    caps = {"train": "samples_per_task", "test": "test_samples_per_task"}

    def examples(task: int, classes: list[int], role: str) -> Examples:
        split, cap = split_of[role], getattr(data, caps[role])
        codes = labels.codes[split]
        wanted = pools[role] & np.isin(codes, classes)
        if domains is not None and data.domains is not None:
            wanted &= np.isin(domains.codes[split], [domains.code(x) for x in data.domains[task]])
        rows = np.flatnonzero(wanted)
        if absent := set(classes) - set(codes[rows].tolist()):
            raise InputError(
                f"Class {labels.names[min(absent)]!r} of task {task} has no {role} rows in the "
                f"{split!r} split of {source.name}. Add some, or take it out of `tasks`."
            )
        if cap is not None:
            if cap < len(classes):
                raise InputError(f"`{caps[role]}` is {cap}, fewer than task {task}'s classes.")
            always = replayed[rows] if role == "train" else np.zeros(len(rows), bool)
            rows = rows[balanced_sample(codes[rows], cap, table.seed, always)]
        return examples_of(task, split, rows, torch.from_numpy(codes[rows]), int(wanted.sum()))

    listed = _classes(table, labels)
    labels.require_one_spelling({x for own in listed for x in own}, isinstance(table.tasks, list))
    if table.scenario == "domain" and domains is None and not prepared_by_task:
        _require_own_rows(listed, source)
    tasks = [
        Task(examples(task, classes, "train"), examples(task, classes, "test"), classes)
        for task, classes in enumerate(listed)
    ]
    taken = torch.cat([task.train.ids for task in tasks]).numpy()
    if len(stray := np.setdiff1d(np.flatnonzero(replayed), taken)):
        raise InputError(
            f"Replayed row {stray[0]} belongs to no task ({len(stray)} such rows). [replay] "
            f"`indices` are rows of the whole {train!r} split, not positions within a task."
        )
    return tasks, labels.names, sentence


def _classes(table: StudyFile, labels: Categories) -> list[list[int]]:
    if isinstance(table.tasks, list):
        if [] in table.tasks:
            raise InputError(f"Task {table.tasks.index([])} has no classes.")
        return [[labels.code(name) for name in task] for task in table.tasks]
    count, every = count_tasks(table), sorted(labels.names)
    if table.scenario == "domain":
        return [every] * count
    if len(every) % count:
        raise InputError(f"{len(every)} classes do not make {count} equal tasks. List each task's.")
    return np.reshape([labels.code(label) for label in every], (count, -1)).tolist()


def _require_own_rows(classes: list[list[int]], source: Source) -> None:
    """Refuse domains that nothing tells apart, since each task would get the rows of them all."""
    if len({frozenset(own) for own in classes}) < len(classes):
        raise InputError(
            "Two tasks have the same classes, and nothing tells their domains apart, so they would "
            "get the same rows. Under [data], list each task's `domains` and name their column "
            f"(there are {list(source.features)}), or give a `transform` that takes `task`."
        )


def _replayed(replay: list[Any], rows: int) -> Bool[np.ndarray, " row"]:
    listed = [row for entry in replay for row in (entry if isinstance(entry, list) else [entry])]
    if listed and max(listed) >= rows:
        raise InputError(
            f"Replayed row {max(listed)} is not in the training split, which has {rows} rows. "
            "[replay] `indices` count from 0."
        )
    return np.isin(np.arange(rows), listed)
