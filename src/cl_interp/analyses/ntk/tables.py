"""Forecast against observation at every boundary between tasks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from math import nan

import pandas as pd
import torch
from torch import Tensor

from cl_interp.analyses.moments import ratio
from cl_interp.analyses.ntk.boundary import Boundary
from cl_interp.analyses.ntk.drift import Modes, agreement, principal_angles, vulnerable_rank
from cl_interp.analyses.ntk.settings import Settings
from cl_interp.errors import InputError
from cl_interp.metrics import margin
from cl_interp.progress import progress
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings

Named = Iterator[tuple[str, dict]]
"""Rows or columns, each set after the name of its table."""


def compute(context: Context, settings: Settings) -> Findings:
    """The tables `forecasts`, `images`, `classes`, `modes`, `subspaces` and `assumptions`; none for
    a single task. `checkpoint` is always the one before the boundary."""
    if len(context.layout.tasks) == 1:
        return Findings()
    _require_one_network(context)
    parts = defaultdict(list)
    jobs = list(product(dict.fromkeys(settings.kernels), context.layout.tasks[:-1]))
    after = None
    for kind, now in progress(jobs, "Forecasting with the NTK", "boundaries"):
        boundary = after if after and now else Boundary(context, settings, kind, now)
        after = Boundary(context, settings, kind, now + 1)
        for name, columns in (*_forecasts(boundary), *_modes(boundary, after.modes())):
            parts[name].append(pd.DataFrame({"kernel": kind, "checkpoint": now} | columns))
        if kind == settings.kernels[0]:
            parts["assumptions"].append(pd.DataFrame([_assumptions(boundary)]))
    return Findings({name: pd.concat(frames, ignore_index=True) for name, frames in parts.items()})


def _require_one_network(context: Context) -> None:
    """A tangent kernel is that of one function of one set of weights."""
    widths = {context.width(checkpoint) for checkpoint in context.layout.tasks}
    if len(widths) > 1 or context.manifest.checkpoints[0].told_task:
        cause = "widens from task to task" if len(widths) > 1 else "is told each image's task"
        raise InputError(
            f'The NTK forecast does not apply to a model that {cause}. Leave "ntk" out.'
        )


def _forecasts(boundary: Boundary) -> Named:
    context, now, found = boundary.context, boundary.now, boundary.forecast()
    sizes = [len(rows) for _, rows in boundary.old]
    drifts, couplings = found["drift"].split(sizes), found["coupling"].split(sizes)
    for (task, rows), drift, coupling in zip(boundary.old, drifts, couplings, strict=True):
        test, choices = context.rows(task, "test"), context.layout.choices(task, now + 1)
        before, after = (boundary.logits(i, "test", [(task, rows)]) for i in (now, now + 1))
        states = {
            "": (before, now),
            "_forecast": (before + drift, now + 1),
            "_next": (after, now + 1),
        }
        images = {"task": task, "id": test.ids[rows].numpy(), "label": test.labels[rows].numpy()}
        right = {}
        for name, (logits, checkpoint) in states.items():
            among = context.layout.choices(task, checkpoint)
            images[f"margin{name}"] = margin(logits, test.targets[rows], among).numpy()
            picked = context.layout.predict(logits, task, checkpoint)
            right[f"accuracy{name}"] = (picked == test.targets[rows]).numpy()
        accuracy = pd.DataFrame(right)
        classes = accuracy.groupby(images["label"]).mean()
        names = [context.layout.names[label] for label in classes.index]
        yield (
            "classes",
            {"task": task, "label": classes.index, "name": names, **classes.to_dict("list")},
        )
        if task == now:
            yield "images", images

        observed = _centred_for_loss((after - before)[:, choices], boundary.squared)
        # The baseline moves every output that is trained to the new task's mean target.
        guess = _centred_for_loss(
            (found["goal"] - before).nan_to_num(nan=0)[:, choices], boundary.squared
        )
        baseline = agreement(guess, observed)
        row = {
            "task": task,
            "images": len(rows),
            **asdict(agreement(_centred_for_loss(drift[:, choices], boundary.squared), observed)),
            "baseline_cosine": baseline.cosine,
            "baseline_centred_cosine": baseline.centred_cosine,
            "coupling": float(coupling[:, choices].mean().sqrt()),
            "drift": float(observed.square().mean().sqrt()),
            **accuracy.mean(),
        }
        yield "forecasts", {name: [value] for name, value in row.items()}


def _centred_for_loss(drift: Tensor, squared: bool) -> Tensor:
    """Cross-entropy is blind to a shift of all of an image's logits, so that part is left out."""
    return drift if squared else drift - drift.mean(1, keepdim=True)


def _modes(boundary: Boundary, following: Modes) -> Named:
    modes, columns = boundary.modes(), boundary.context.layout.columns(0)
    before, after = (
        boundary.logits(i, "test", boundary.old[:1]) for i in (boundary.now, boundary.next)
    )
    drift, count = (after - before)[:, columns].double(), len(modes.values)
    yield (
        "modes",
        {
            "mode": torch.arange(1, count + 1).numpy(),
            "repeats": modes.repeats,
            "eigenvalue": modes.values.double().numpy(),
            "energy": modes.energy(drift).numpy(),
            "chance": modes.repeats / drift.numel(),
        },
    )
    angles = principal_angles(modes, following)
    yield (
        "subspaces",
        {
            "modes": [count],
            "vulnerable_rank": pd.array([vulnerable_rank(modes, drift)], dtype="Int64"),
            "dimension": drift.numel(),
            "mean_angle": float(angles.mean()),
            "largest_angle": float(angles[-1]) if len(angles) else nan,
        },
    )


def _assumptions(boundary: Boundary) -> dict:
    context, now = boundary.context, boundary.now
    before, after = (context.activations(i, now, "test") for i in (now, now + 1))
    head = context.head(now)
    return {
        "checkpoint": now,
        "squared_loss": boundary.squared,
        "linear_head": head is not None and not head.cosine,
        "features_moved": ratio((after - before).norm(), before.norm()),
    }
