"""Checks that the checkpoints were rebuilt rightly: a wrong model looks just like forgetting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment

from cl_interp.errors import InputError
from cl_interp.metrics import ACCURACY
from cl_interp.study.layout import Layout
from cl_interp.study.study import Study
from cl_interp.validation.dry_run import DryRun

CLEARLY_BETTER = 0.1
LOGGED_TOLERANCE = 0.01
_MASKED = -100.0
_SUSPECTS = (
    "Compare these with the training run: the classes and their order in `tasks`; `outputs`; the "
    "`mean`, `std` and `size` of the images; the model's definition, since a changed activation "
    "or stride loads without complaint; and the order of the checkpoints."
)


def require_outputs(layout: Layout, dry_runs: Sequence[DryRun]) -> None:
    """Refuse a checkpoint whose head is too small for the classes that it has learned."""
    _require_heads_match(layout, dry_runs)
    other = _other_outputs(layout)
    for task, accuracy in enumerate(_accuracies(layout, dry_runs)):
        if math.isnan(accuracy):
            fits = not any(map(math.isnan, _accuracies(other, dry_runs)))
            raise InputError(
                f"{dry_runs[task].info.name} has {dry_runs[task].logits.shape[1]} outputs, but "
                f"task {task} needs {int(layout.choices(task, task).max()) + 1}. "
                + (f'Set outputs = "{other.outputs}". ' if fits else "")
                + "Check `tasks` and the order of the checkpoints. If all tasks share one small "
                'head, the scenario is "domain".'
            )


def _require_heads_match(layout: Layout, dry_runs: Sequence[DryRun]) -> None:
    """Refuse heads that cannot be meant as the study reads them."""
    for task, dry_run in enumerate(dry_runs):
        name, logits, columns = dry_run.info.name, dry_run.logits, layout.columns(task)
        if logits.shape[1] == 1 and len(columns) == 2:
            raise InputError(
                f"{name} has a single logit for two classes. Have its forward return two, as "
                "`torch.cat([torch.zeros_like(z), z], 1)` does."
            )
        heads = len(dry_run.info.head_paths)
        if layout.scenario == "domain" and heads > 1 and logits.shape[1] >= heads * len(columns):
            raise InputError(
                f'{name} has {heads} heads, but in the "domain" scenario all tasks share one. Use '
                '"task", and renumber the labels so that each task has its own.'
            )
        if (
            columns.max() < logits.shape[1]
            and (masked := (logits[:, columns] <= _MASKED).all(0)).any()
        ):
            constant = (logits[:, columns][:, masked] == logits[:1, columns][:, masked]).all()
            if constant and (logits > _MASKED).any():
                raise InputError(
                    f"{name} masks its output {int(columns[masked][0])}, which the study reads as "
                    f"a class of task {task}. Under `outputs`, list each class's place among all "
                    "of the model's outputs, with its heads side by side."
                )


def is_vouched_for(study: Study, dry_runs: Sequence[DryRun]) -> bool:
    """Whether every checkpoint scores, on the task that it has just learned, what was logged. That
    is better evidence than any of our checks."""
    logged, scores = _logged(study), _accuracies(study.layout, dry_runs)
    return all(
        (task, task) in logged
        and abs(score - logged[task, task]) <= LOGGED_TOLERANCE + _sampling(logged[task, task], x)
        for task, (score, x) in enumerate(zip(scores, dry_runs, strict=True))
    )


def _sampling(accuracy: float, dry_run: DryRun) -> float:
    """How far the accuracy on a dry run's sample may lie from that on the whole split."""
    return 4 * math.sqrt(max(accuracy * (1 - accuracy), 0.01) / len(dry_run.labels))


def check_doubts(dry_runs: Sequence[DryRun]) -> None:
    """Refuse a checkpoint whose file may lack something that training changed."""
    for dry_run in dry_runs:
        if dry_run.doubts:
            raise InputError(
                f"{dry_run.info.name}: {' '.join(dry_run.doubts)} If training left that as it was, "
                "show it with `expected_accuracy`, or set check = false."
            )


def check_rebuild(study: Study, dry_runs: Sequence[DryRun]) -> list[int]:
    """Judge each checkpoint on a sample of the task that it has just learned. If few fail, return
    their tasks."""
    layout, other = study.layout, _other_outputs(study.layout)
    given, alternative = _accuracies(layout, dry_runs), _accuracies(other, dry_runs)
    if fmean(alternative) > fmean(given) + CLEARLY_BETTER:
        raise InputError(
            f"On the tasks that they have just learned, the checkpoints score {fmean(given):.0%} "
            f"as the study reads their outputs, and {fmean(alternative):.0%} with outputs = "
            f'"{other.outputs}". Set that, or correct the order of the classes in `tasks`.'
        )
    poor = [task for task, dry_run in enumerate(dry_runs) if _at_chance(layout, task, dry_run)]
    if 2 * len(poor) > len(dry_runs):
        scores = ", ".join(
            f"{dry_runs[task].info.name}: {_balanced_accuracy(layout, task, dry_runs[task]):.0%}"
            for task in poor[:5]
        )
        raise InputError(
            f"{len(poor)} of {len(dry_runs)} checkpoints are no better than chance on the task "
            f"that they have just learned (balanced accuracy among its classes: {scores}), so the "
            f"model is probably not rebuilt as it was trained. {_SUSPECTS} {study.preprocessing} "
            "If they really are this poor, set check = false."
        )
    matched = [_best_matched(dry_run) for dry_run in dry_runs]
    if 2 * sum(x > y + 2 * CLEARLY_BETTER for x, y in zip(matched, given, strict=True)) > len(
        dry_runs
    ):
        raise InputError(
            f"On the tasks that they have just learned, the checkpoints score {fmean(given):.0%}, "
            f"but {fmean(matched):.0%} under another matching of outputs to classes. Check "
            "`scenario`, `tasks` and `outputs`. If they are right, set check = false."
        )
    for (checkpoint, task), logged in _logged(study).items():
        if checkpoint == task and not dry_runs[task].info.per_image:
            _compare(
                study, checkpoint, task, given[task], logged, _sampling(logged, dry_runs[task])
            )
    return [task for task in layout.tasks if task in poor or given[task] < 0.01]


def check_logged(study: Study, accuracy: Sequence[Sequence[float | None]]) -> None:
    """Compare the accuracies that the user's framework logged with ours on the test splits."""
    for (checkpoint, task), logged in _logged(study).items():
        # A capped test split is a sample of the one that the framework used.
        test = study.examples(task, "test")
        left_out = 1 - len(test) / max(test.uncapped, len(test))
        sampling = 4 * math.sqrt(left_out * logged * (1 - logged) / len(test))
        _compare(study, checkpoint, task, accuracy[checkpoint][task] or 0.0, logged, sampling)


def _compare(study: Study, index: int, task: int, ours: float, logged: float, slack: float) -> None:
    if abs(ours - logged) > LOGGED_TOLERANCE + slack:
        raise InputError(
            f"{study.checkpoint(index).name} scores {ours:.1%} on task {task}, but "
            f"`expected_accuracy` says {logged:.1%}. It wants each task's own accuracy, not the "
            f"mean over the tasks seen. {_SUSPECTS} For iCaRL's accuracy, set "
            'classifier = "nearest_mean" under [model]; for that of BiC, `bias_correction`.'
        )


def _logged(study: Study) -> dict[tuple[int, int], float]:
    rows: Any = study.expected_accuracy
    if rows is None:
        return {}
    if len(rows) != len(study.tasks):
        raise InputError(
            f"`expected_accuracy` has {len(rows)} entries for {len(study.tasks)} tasks."
        )
    logged = {
        (i, j): float(value)
        for i, row in enumerate(rows)
        for j, value in (enumerate(row[: i + 1]) if hasattr(row, "__len__") else [(i, row)])
        if value is not None and not math.isnan(value)
    }
    if not all(0 <= value <= 1 for value in logged.values()):
        raise InputError("`expected_accuracy` must hold accuracies from 0 to 1.")
    return logged


def _other_outputs(layout: Layout) -> Layout:
    return replace(layout, outputs="labels" if layout.outputs == "learned" else "learned")


def _accuracies(layout: Layout, dry_runs: Sequence[DryRun]) -> list[float]:
    """NaN where the head has too few outputs for this layout."""
    return [
        float((layout.predict(s.logits, t, t) == layout.targets(s.labels)).float().mean())
        if 0 <= layout.choices(t, t).min() <= layout.choices(t, t).max() < s.logits.shape[1]
        else math.nan
        for t, s in enumerate(dry_runs)
    ]


def _best_matched(dry_run: DryRun) -> float:
    """The accuracy, on half of the sample, of the one-to-one matching of classes to outputs that
    is best on the other half."""
    classes, picks = dry_run.labels.unique(return_inverse=True)[1], dry_run.logits.argmax(1)
    counts = torch.zeros(2, int(classes.max()) + 1, dry_run.logits.shape[1])
    counts.index_put_(
        (torch.arange(len(picks)) % 2, classes, picks), torch.ones(()), accumulate=True
    )
    rows, columns = linear_sum_assignment(counts[0].numpy(), maximize=True)
    return float(counts[1, rows, columns].sum() / counts[1].sum())


def _balanced_accuracy(layout: Layout, task: int, dry_run: DryRun) -> float:
    """Among the task's own classes, so that a bias to new classes cannot raise it."""
    targets = layout.targets(dry_run.labels)
    right = ACCURACY.score(dry_run.logits, targets, layout.columns(task))
    return float(torch.stack([right[targets == c].mean() for c in targets.unique()]).mean())


def _at_chance(layout: Layout, task: int, dry_run: DryRun) -> bool:
    chance = 1 / len(layout.columns(task))
    noise = min(2 * math.sqrt(chance * (1 - chance) / len(dry_run.labels)), 0.1)
    return chance < 1 and _balanced_accuracy(layout, task, dry_run) <= chance + noise
