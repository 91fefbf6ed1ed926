"""The figures that continual-learning papers report, for `summary["metrics"]`."""

from collections.abc import Callable
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cl_interp.keys import code_key, key_of
from cl_interp.metrics import ACCURACY
from cl_interp.models.readouts import Head, nearest_mean_head
from cl_interp.store.outcomes import accuracy_matrix, outcomes
from cl_interp.store.shards import Shard
from cl_interp.store.store import Store
from cl_interp.store.text import ScoredText

Matrix = list[list[Any]]
"""`[i][j]` is about task `j` after task `i`, and None where `j > i`."""
TOP = 5


def standard_metrics(store: Store) -> dict[str, Any]:
    """Every figure, as docs/formats.md defines them. One that does not apply is None."""
    key = key_of(store.key, code_key(__name__))
    return store.shards.cached(key, lambda: Shard(meta=_measure(store))).meta


def average_forgetting(accuracy: Matrix) -> float | None:
    """The mean, over old tasks, of the best accuracy before the last task minus the final one."""
    *earlier, final = accuracy
    drops = [max(row[task] for row in earlier[task:]) - final[task] for task in range(len(earlier))]
    return fmean(drops) if drops else None


def _measure(store: Store) -> dict[str, Any]:
    layout, batched = store.layout, store.manifest.batched
    accuracy: Matrix = accuracy_matrix(store)
    sizes = [
        int(ScoredText(store, task).counts.sum())
        if layout.vocabulary
        else len(store.rows(task, "test"))
        for task in layout.tasks
    ]
    curve = [fmean(row[: i + 1], sizes[: i + 1]) for i, row in enumerate(accuracy)]
    changes = [accuracy[-1][task] - accuracy[task][task] for task in layout.tasks[:-1]]
    has_classes = not layout.vocabulary
    forward, baseline = _forward_transfer(store) if has_classes else (None, None)
    competing = layout.scenario == "class"
    return {
        "final_accuracy": fmean(accuracy[-1]),
        "incremental_accuracy": curve,
        "average_incremental_accuracy": fmean(curve),
        "forgetting": average_forgetting(accuracy),
        "backward_transfer": fmean(changes) if changes else None,
        "forward_transfer": forward,
        "forward_transfer_baseline": baseline,
        "task_il_accuracy": _matrix(store, partial(_within_task, store)) if competing else None,
        "task_confusion": _task_confusion(store) if competing else None,
        "top5_accuracy": _matrix(store, partial(_top_five, store)) if has_classes else None,
        "head_accuracy": _head_accuracy(store, accuracy),
        "nearest_mean_accuracy": _nearest_mean_accuracy(store, accuracy) if has_classes else None,
        "batched": batched.model_dump() if batched else None,
    }


def _matrix(store: Store, cell: Callable[[int, int], float]) -> Matrix:
    tasks = store.layout.tasks
    return [[cell(i, j) if j <= i else None for j in tasks] for i in tasks]


def _accuracy(store: Store, logits: Tensor, task: int, choices: Tensor) -> float:
    return float(ACCURACY.score(logits, store.rows(task, "test").targets, choices).double().mean())


def _within_task(store: Store, checkpoint: int, task: int) -> float:
    own = store.layout.columns(task).unique()
    return _accuracy(store, store.logits(checkpoint, task, "test"), task, own)


def _top_five(store: Store, checkpoint: int, task: int) -> float:
    choices = store.layout.choices(task, checkpoint)
    logits = store.logits(checkpoint, task, "test")[:, choices]
    best = choices[logits.argsort(dim=1, descending=True, stable=True)[:, :TOP]]
    return float((best == store.rows(task, "test").targets[:, None]).any(1).double().mean())


def _task_confusion(store: Store) -> list[list[float]]:
    """`[j][k]`: the share of task `j`'s images that the last checkpoint gives to task `k`."""
    layout = store.layout
    picks = [outcomes(store, layout.tasks[-1], task).predictions for task in layout.tasks]
    columns = [layout.columns(task) for task in layout.tasks]
    return [[float(torch.isin(x, own).double().mean()) for own in columns] for x in picks]


def _forward_transfer(store: Store) -> tuple[float | None, str | None]:
    """The accuracy on each task just before it is learned, less that of the initial checkpoint, or
    less chance. Undefined if the checkpoints have no outputs for a task until they learn it."""
    layout, checkpoints = store.layout, store.manifest.checkpoints

    def ahead(checkpoint: int) -> Callable[[int], float | None]:
        def accuracy(task: int) -> float | None:
            logits, choices = store.logits(checkpoint, task, "test"), layout.choices(task, task)
            if checkpoints[checkpoint].told_task or choices.max() >= logits.shape[1]:
                return None
            masked = not logits[:, choices].isfinite().all()
            return None if masked else _accuracy(store, logits, task, choices)

        return accuracy

    later = layout.tasks[1:]
    before: list[Any] = [ahead(task - 1)(task) for task in later]
    if not later or None in before:
        return None, None
    initial: list[Any] = list(map(ahead(-1), later)) if -1 in checkpoints else [None]
    if None not in initial:
        return fmean(before) - fmean(initial), "initial"
    return fmean(before) - fmean(1 / len(layout.choices(task, task)) for task in later), "chance"


def _with_heads(store: Store, head_of: Callable[[int], Head]) -> Matrix:
    head_of = cache(head_of)

    def cell(checkpoint: int, task: int) -> float:
        logits = head_of(checkpoint)(store.activations(checkpoint, task, "test"))
        return _accuracy(store, logits, task, store.layout.choices(task, checkpoint))

    return _matrix(store, cell)


def _head_accuracy(store: Store, accuracy: Matrix) -> Matrix | None:
    if store.manifest.classifier == "head":
        return accuracy
    layout = store.layout
    heads: list[Any] = [store.head(checkpoint, unused=True) for checkpoint in layout.tasks]
    for checkpoint, head in enumerate(heads):
        needed = max(layout.columns(task).max() for task in range(checkpoint + 1))
        is_absent = store.manifest.checkpoints[checkpoint].head_paths == ["hook_out"]
        if head is None or is_absent or needed >= len(head.weight):
            return None
    return _with_heads(store, heads.__getitem__)


def _nearest_mean_accuracy(store: Store, accuracy: Matrix) -> Matrix:
    """The study's own, if that is its classifier; otherwise with means of all training images."""
    if store.manifest.classifier == "nearest_mean":
        return accuracy
    outputs = max(int(store.layout.columns(task).max()) for task in store.layout.tasks) + 1

    def head(checkpoint: int) -> Head:
        sums = torch.zeros(outputs, store.width(checkpoint))
        for task in range(checkpoint + 1):
            targets, start = store.rows(task, "train").targets, 0
            for h in store.batches(checkpoint, task, "train"):
                sums.index_add_(0, targets[start : (start := start + len(h))], normalize(h[:, 0]))
        return nearest_mean_head(sums)

    return _with_heads(store, head)
