"""What each checkpoint makes of each test image, from the stored logits."""

from dataclasses import dataclass

import pandas as pd
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cl_interp.metrics import ACCURACY, Metric, predict
from cl_interp.store.store import Store
from cl_interp.store.text import ScoredText


@dataclass(frozen=True)
class Outcomes:
    """One checkpoint on the test images of a task that it has learned."""

    predictions: Int[Tensor, " image"]
    """The output that it picks."""
    right: Bool[Tensor, " image"]
    margins: Float[Tensor, " image"]


def outcomes(store: Store, checkpoint: int, task: int, metric: Metric = ACCURACY) -> Outcomes:
    """The checkpoint's picks, and the metric's margins."""
    rows = store.rows(task, "test")
    if store.layout.vocabulary:
        text = ScoredText(store, task)
        expected = text.predictions(checkpoint, rows.ids)
        return Outcomes(expected, expected == rows.targets, text.scores(checkpoint, rows.ids))
    logits, targets = store.logits(checkpoint, task, "test"), rows.targets
    choices = store.layout.choices(task, checkpoint)
    predictions = predict(logits, choices)
    return Outcomes(predictions, predictions == targets, metric.margin(logits, targets, choices))


def accuracy_matrix(store: Store) -> list[list[float | None]]:
    """`[i][j]`: test accuracy on task `j` after task `i`, or None where `j > i`."""

    def accuracy(checkpoint: int, task: int) -> float:
        if store.layout.vocabulary:
            return ScoredText(store, task).accuracy(checkpoint)
        return float(outcomes(store, checkpoint, task).right.double().mean())

    tasks = store.layout.tasks
    return [[accuracy(i, j) if j <= i else None for j in tasks] for i in tasks]


def outcome_table(store: Store, before: int, after: int, metric: Metric = ACCURACY) -> pd.DataFrame:
    """For each test image of the task that `before` had just learned: its id, its label, and its
    outcome and margin at both checkpoints."""
    task = store.layout.task_of(before)
    rows = store.rows(task, "test")
    table = pd.DataFrame({"id": rows.ids.numpy(), "label": rows.labels.numpy()})
    for when, checkpoint in {"before": before, "after": after}.items():
        found = outcomes(store, checkpoint, task, metric)
        table[f"right_{when}"], table[f"margin_{when}"] = found.right.numpy(), found.margins.numpy()
    return table
