"""`report-data/run.json`: what a result is of, and where its parts are."""

import math

from pydantic import BaseModel
from torch import Tensor

from cl_interp.accounts.pair import PairId
from cl_interp.data.examples import IMAGE
from cl_interp.metrics import ACCURACY
from cl_interp.store.manifest import Manifest
from cl_interp.store.store import Store
from cl_interp.store.text import ScoredText


class Units(BaseModel, frozen=True):
    """What the accounts' scores are called, and how they are shown."""

    name: str = ACCURACY.name
    unit: str = ACCURACY.unit
    example: str = IMAGE
    """What one example is called."""


class TaskInfo(BaseModel, frozen=True):
    """What the report says of a task beyond its tables."""

    training_images: int
    test_images: int
    learned: bool
    """Whether its own checkpoint does better than chance."""
    test_tokens: int = 0
    """For a language model, all scored tokens, of which the test examples are a sample."""


class SavedSection(BaseModel, frozen=True):
    """The section that a user's analysis drew, which we could not draw again."""

    title: str
    finding: str
    folded: bool
    html: str
    figures: list[str]
    """Each of its plotly figures, as JSON."""


class AnalysisInfo(BaseModel, frozen=True):
    """The names of what one analysis found."""

    name: str
    tables: list[str]
    summary: list[str]
    files: list[str]
    section: SavedSection | None
    """None for a built-in analysis."""


class RunInfo(BaseModel, frozen=True):
    """A finished run."""

    manifest: Manifest
    """As it was then. Recording the folder again changes the store's, but removes no shard."""
    units: Units
    tasks: list[TaskInfo]
    analyses: list[AnalysisInfo]
    dictionaries: dict[str, str]
    """The key of each site's dictionary in the store."""
    latents: list[tuple[PairId, str]]
    """Each pair, with the key of its latents."""
    observed: dict[str, dict[int, str]]
    """The same for every site and task."""


def task_info(store: Store, task: int) -> TaskInfo:
    """A task is not learned if its own checkpoint guesses, among the task's classes or among all
    that it has seen. Every class counts alike, and too few test images prove nothing."""
    sizes = {
        "training_images": len(store.rows(task, "train")),
        "test_images": len(store.rows(task, "test")),
    }
    if store.layout.vocabulary:
        return TaskInfo(
            **sizes, learned=True, test_tokens=int(ScoredText(store, task).counts.sum())
        )
    logits, targets = store.logits(task, task, "test"), store.rows(task, "test").targets

    def guesses(choices: Tensor) -> bool:
        right, chance = ACCURACY.score(logits, targets, choices), 1 / len(choices)
        balanced = sum(float(right[targets == x].mean()) for x in targets.unique())
        noise = min(2 * math.sqrt(chance * (1 - chance) / len(right)), 0.1)
        return chance < 1 and balanced / len(targets.unique()) <= chance + noise

    among = store.layout.columns(task).unique(), store.layout.choices(task, task)
    return TaskInfo(**sizes, learned=not any(map(guesses, among)))
