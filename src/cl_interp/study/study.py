"""A study: one checkpoint and one pair of data sets per task, and what to find out about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.data.corpus import TokenExamples
from cl_interp.data.examples import Examples, TorchExamples
from cl_interp.data.text import TextExamples
from cl_interp.errors import InputError, require_one_of
from cl_interp.metrics import ACCURACY, TOKEN_METRIC
from cl_interp.models.axes import Axes
from cl_interp.study.corrections import corrections_by_task
from cl_interp.study.layout import SPLITS, Layout, Split
from cl_interp.study.numbering import numbered_checkpoints
from cl_interp.study.settings import StudySettings

MAX_TASKS = 200
HEAD, NEAREST_MEAN = CLASSIFIERS = ("head", "nearest_mean")


@dataclass(frozen=True)
class Task:
    """One task's data. Each split is a torch `Dataset` of `(input, label)` pairs."""

    train: Any
    test: Any
    classes: Sequence[int] | None = None
    """Its labels, in the order of the model's outputs. By default those of `test`, ascending."""


@dataclass(frozen=True)
class InitialData(Task):
    """Data that the model could classify before the first task."""

    class_names: Mapping[int, str] | Sequence[str] = field(default_factory=dict)
    outputs: str | Sequence[int] | None = None
    """As `Study.outputs`, if the initial model's own head knows these classes. By default a linear
    probe on its features stands for what it knew."""
    name: str | None = None
    """What the report calls it."""


@dataclass(frozen=True, kw_only=True)
class Study(StudySettings):
    """Everything that a run reads: tasks, checkpoints, and the fields of `StudySettings`. A study
    file builds one; so can you, from live objects."""

    tasks: Sequence[Task]
    checkpoints: Sequence[Checkpoint | Callable[..., Any]]
    """The model after each task: modules, or functions of no arguments that return them. Or
    `Checkpoint`s, in any order, of which a task may have several."""
    outputs: str | Sequence[int] = "learned"
    """Output j is the j-th class "learned", or label j ("labels"); or list each class's output."""
    head: str | None = None
    """The path of the module whose input is "features". By default it is found by running."""
    axes: Mapping[str, Axes] = field(default_factory=dict)
    """The axes of any sites for which those that are found by running are wrong."""
    classifier: str | Callable[..., Any] = "head"
    """What predicts: the model's own "head"; the "nearest_mean" of normalised features; or a
    function from a checkpoint's `TrainingFeatures` to a function from features to logits."""
    prototypes: str | Tensor | Sequence[Tensor] | None = None
    """The means for "nearest_mean", a row for each output: their name in the checkpoints, a matrix
    for each task, or one for all. By default they are looked for, and else computed."""
    bias_correction: Sequence[Sequence[Any]] | None = None
    """For each checkpoint, `[scale, shift]` for its newest task's logits, or such a pair for each
    task so far."""
    forward_args: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments of the models' `forward`. One that takes a task is given it unasked."""
    prompt_keys: Sequence[str] | None = None
    """Patterns of the names of the weights that choose among prompts or adapters. By default they
    are known by their usual names."""
    class_names: Mapping[int, str] | Sequence[str] = field(default_factory=dict)
    initial: Checkpoint | Callable[..., Any] | None = None
    """The model before the first task, which gets the checkpoint index -1."""
    initial_data: "InitialData | None" = None
    """What `initial` knew, on which it gets accounts of its own."""
    replay: Sequence[Any] | None = None
    """Ids of replayed training rows: one list, or a list for each task of what it replayed."""
    expected_accuracy: Sequence[Any] | None = None
    """Logged accuracies from 0 to 1: one for each task just learned, or the matrix's rows."""
    expected_batch_size: int | None = None
    """The size of the batches in which those were measured, for a model that depends on them."""
    preprocessing: str = "The inputs are as the data sets give them."
    """How the inputs were prepared, for the report to state."""

    def __post_init__(self) -> None:
        if self.tasks and isinstance(self.tasks[0].test, TokenExamples):
            self._settle_for_tokens()
        self.require_valid_settings()
        for name, known in {"outputs": ("learned", "labels"), "classifier": CLASSIFIERS}.items():
            if isinstance(value := getattr(self, name), str):
                require_one_of(name, value, known)
        if not 1 <= len(self.tasks) <= MAX_TASKS:
            raise InputError(f"A study has 1 to {MAX_TASKS} tasks, not {len(self.tasks)}.")
        _ = self.numbered
        for task, (train, test) in enumerate((t.train, t.test) for t in self.tasks):
            if not all(hasattr(split, "__len__") and len(split) for split in (train, test)):
                raise InputError(f"Task {task} needs training and test sets, indexable, not empty.")
        _ = self.compared, self.layout, self.corrections
        self._require_consistent()
        if self.replayed:
            ids = {row for examples in self._examples["train"] for row in examples.ids.tolist()}
            if unknown := {row for rows in self.replayed for row in rows} - ids:
                raise InputError(
                    f"The replayed row {min(unknown)} is in no task. Ids are the indices of "
                    "subsets of one data set, or else count through the tasks' training sets."
                )

    def _settle_for_tokens(self) -> None:
        """A language model has one scenario and one metric."""
        if self.metric not in (ACCURACY.name, "log-likelihood", TOKEN_METRIC):
            raise InputError("A language model's `metric` is the log-likelihood. Leave it out.")
        for name, value in {"scenario": "domain", "metric": TOKEN_METRIC}.items():
            object.__setattr__(self, name, value)
        given = (self.replay, self.expected_accuracy, self.bias_correction, self.initial_data)
        if self.classifier != HEAD or any(x is not None for x in given):
            raise InputError(
                "`classifier`, `replay`, `expected_accuracy`, `bias_correction` and `initial_data` "
                "need classes, so they do not apply to a language model."
            )
        prompted = any(getattr(x.test, "has_prompts", False) for x in self.tasks)
        if prompted and set(self.sites) != {"features"}:
            raise InputError(
                'With a `prompt`, the one site is "features": at an inner one, what changed in the '
                "prompt's activations would count as the later layers' doing."
            )

    @property
    def kind(self) -> str:
        """What one example is: an "image", a "text" or a "token"."""
        return self.examples(0, "test").kind

    def _require_consistent(self) -> None:
        if len(kinds := {x.kind for split in self._examples.values() for x in split}) > 1:
            raise InputError(f"The tasks have examples of several kinds: {sorted(kinds)}.")
        if self.prototypes is not None and self.classifier != NEAREST_MEAN:
            raise InputError(f'`prototypes` are for classifier = "{NEAREST_MEAN}".')
        if isinstance(self.prototypes, list | tuple) and len(self.prototypes) != len(self.tasks):
            raise InputError(
                f"There are {len(self.prototypes)} sets of `prototypes` for {len(self.tasks)} "
                "tasks."
            )
        if self.initial_data is not None and self.initial is None:
            raise InputError("`initial_data` needs `initial`, the model before the first task.")

    @cached_property
    def corrections(self) -> list[Tensor] | None:
        """For each checkpoint, the scale and shift of each task so far, (task, 2)."""
        if self.bias_correction is None:
            return None
        return corrections_by_task(self.bias_correction, len(self.tasks))

    @cached_property
    def numbered(self) -> dict[int, Checkpoint]:
        """Every checkpoint, by its id."""
        return numbered_checkpoints(self.checkpoints, self.initial, len(self.tasks))

    def checkpoint(self, index: int) -> Checkpoint:
        """The checkpoint with this id: that after task `index`, or the initial one for -1."""
        return self.numbered[index]

    def examples(self, task: int, split: Split) -> Examples:
        """One split of one task."""
        return self._examples[split][task]

    @cached_property
    def _examples(self) -> dict[Split, list[Examples]]:
        found = {split: [getattr(t, split) for t in self.tasks] for split in SPLITS}
        texts = [x for own in found.values() for x in own if isinstance(x, TextExamples)]
        longest = max((x.positions for x in texts), default=0)
        return {split: _with_ids(own, longest) for split, own in found.items()}

    @cached_property
    def layout(self) -> Layout:
        """Each task's classes, and the outputs that stand for them."""
        tasks = {id: checkpoint.task for id, checkpoint in self.numbered.items()}
        if isinstance(first := self.examples(0, "test"), TokenExamples):
            size = len(first.corpus.tokenizer)
            return Layout("domain", ((),) * len(self.tasks), {}, "labels", tasks, size)
        classes = tuple(self._classes(task) for task in range(len(self.tasks)))
        labels = [label for task in classes for label in task]
        scopes = classes if self.scenario == "domain" else [labels]
        if twice := [x for scope in scopes if len(set(scope)) < len(scope) for x in _twice(scope)]:
            raise InputError(
                f"Class {twice[0]} is listed twice in `tasks`. Only the tasks of the "
                '"domain" scenario share classes. If the labels restart in each task, renumber '
                "them so that they run on, as the model's heads do when set side by side."
            )
        needed = max(map(len, scopes))
        outputs: Any = self.outputs if isinstance(self.outputs, str) else tuple(self.outputs)
        if isinstance(outputs, tuple) and (len(outputs) != needed or min(outputs) < 0):
            raise InputError(
                f"`outputs` must list {needed} outputs, from 0 up: one for each class."
            )
        given = self.class_names
        names = given if isinstance(given, Mapping) else dict(enumerate(given))
        scenario: Any = self.scenario
        return Layout(scenario, classes, {x: str(names.get(x, x)) for x in labels}, outputs, tasks)

    def _classes(self, task: int) -> tuple[int, ...]:
        given = self.tasks[task].classes
        if given is None:
            test = self.examples(task, "test")
            chunks = (range(len(test))[start : start + 256] for start in range(0, len(test), 256))
            given = sorted({x for rows in chunks for x in test.read(rows).labels.tolist()})
        if len(given) == 0:
            raise InputError(f"Task {task} has no classes.")
        return tuple(map(int, given))

    @cached_property
    def compared(self) -> list[tuple[int, int]]:
        """The checkpoints `(before, after)` of each account. Its task is `before`."""
        last = len(self.tasks) - 1
        if isinstance(self.pairs, str):
            return [(a, last if self.pairs == "last" else a + 1) for a in range(last)]
        for pair in self.pairs:
            if len(pair) != 2 or not 0 <= pair[0] < pair[1] <= last:
                raise InputError(
                    f"The pair {list(pair)} is not [before, after] with 0 ≤ before < after ≤ "
                    f"{last}."
                )
        return sorted({(int(a), int(b)) for a, b in self.pairs})

    @cached_property
    def replayed(self) -> list[list[int]] | None:
        """For each task, the ids of the training rows that could be replayed while learning it."""
        if self.replay is None:
            return None
        if not any(map(_is_list, self.replay)):
            return [[int(row) for row in self.replay]] * len(self.tasks)
        lists = [[int(row) for row in rows] for rows in self.replay]
        if len(lists) == len(self.tasks) - 1:
            return [[], *lists]
        if len(lists) != len(self.tasks):
            raise InputError(f"`replay` has {len(lists)} lists for {len(self.tasks)} tasks.")
        # Only an empty first list can be what task 0 replayed; otherwise each is a buffer as it
        # stood after its task.
        return [[], *lists[:-1]] if lists[0] else lists

    def exemplars(self, task: int) -> list[int]:
        """The ids of the training rows in the buffer as it stood after a task, as far as known."""
        if self.replay is None or self.replayed is None:
            return []
        if task + 1 < len(self.tasks):
            return self.replayed[task + 1]
        last: Any = self.replay[-1] if len(self.replay) else None
        return [int(row) for row in last] if _is_list(last) else self.replayed[task]


def _is_list(entry: Any) -> bool:
    return isinstance(entry, Sequence) or bool(getattr(entry, "ndim", 0))


def _twice(labels: Sequence[int]) -> list[int]:
    return [label for label in labels if labels.count(label) > 1]


def _with_ids(splits: Sequence[Any], positions: int) -> list[Examples]:
    """Give ids: the indices of subsets of one data set, or else a count through all tasks. Texts
    are padded to so many `positions`."""
    if all(isinstance(split, Subset) and split.dataset is splits[0].dataset for split in splits):
        ids = [torch.as_tensor(split.indices).long() for split in splits]
    else:
        ends = accumulate(map(len, splits))
        ids = [torch.arange(end - len(s), end) for s, end in zip(splits, ends, strict=True)]

    def examples(split: Any, rows: torch.Tensor) -> Examples:
        if isinstance(split, TextExamples):
            return split.among_tasks(positions, rows)
        return split if isinstance(split, Examples) else TorchExamples(split, rows)

    return list(map(examples, splits, ids))
