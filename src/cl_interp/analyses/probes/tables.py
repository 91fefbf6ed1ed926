"""Probes at every checkpoint and site, and the repair of the last head."""

from functools import partial
from itertools import product
from statistics import fmean

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from cl_interp.analyses.probes import buffer
from cl_interp.analyses.probes.data import ProbeData, head_groups, rows_within_memory
from cl_interp.analyses.probes.gaussians import Views, remember, repaired_head
from cl_interp.metrics import margin
from cl_interp.models.axes import resized
from cl_interp.models.readouts import Head
from cl_interp.models.sites import FEATURES
from cl_interp.progress import progress
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings

HEAD_FILE = "repaired_head.safetensors"
WIDEST_REPAIR = 8192
"""Repair and the buffer's statistics keep covariances, so wider features go without them."""
_WIDEST_HISTORY = 2048
_IMAGE_COLUMNS = ["task", "checkpoint", "id", "right", "margin"]


def compute(context: Context, c: float, memory: int, standardise: bool) -> Findings:
    """The tables `accuracy`, `images` and `sizes`, and with replay `buffer`, `lda` and `repair`."""
    layout, network = context.layout, context.accuracy()
    rows, images = [], []
    jobs = list(product(context.manifest.sites, layout.tasks))
    for site, checkpoint in progress(jobs, "Fitting probes", "checkpoints"):
        data = ProbeData(context, checkpoint, site, memory, standardise)
        logits = data.logits(partial(_probe, data, c=c))
        for task, probe in enumerate(data.accuracies(logits)):
            fitted = data.everything[task]
            scores = network[checkpoint][task], probe, int(fitted.sum()), len(fitted)
            rows.append((site, checkpoint, task, *scores))
            if site == FEATURES and (task, checkpoint) in context.manifest.pairs:
                images.append(_images(data, task, logits[task]))
    names = ["site", "checkpoint", "task", "network", "probe", "fitted_on", "available"]
    accuracy = pd.DataFrame(rows, columns=names)
    learned = accuracy.groupby(["site", "task"])[["network", "probe"]].transform("first")
    accuracy["shallow"] = learned.network - accuracy.network
    accuracy["deep"] = learned.probe - accuracy.probe
    is_final = (accuracy.site == FEATURES) & (accuracy.checkpoint == layout.tasks[-1])
    accuracy.loc[is_final, "frozen"] = [
        _frozen_accuracy(context, task, c, memory, standardise)
        for task in progress(layout.tasks, "Probing frozen backbones", "checkpoints")
    ]
    accuracy["deep_controlled"] = accuracy.frozen - accuracy.probe

    probes = accuracy[accuracy.site == FEATURES].set_index(["checkpoint", "task"]).probe.to_dict()
    summary: dict = {
        "probe_accuracy": [[probes.get((i, j)) for j in layout.tasks] for i in layout.tasks]
    }
    data = ProbeData(context, layout.tasks[-1], FEATURES, memory, standardise)
    tables = {
        "accuracy": accuracy,
        "images": pd.concat(images or [pd.DataFrame(columns=_IMAGE_COLUMNS)], ignore_index=True),
        "sizes": buffer.sizes(data, c, fmean(summary["probe_accuracy"][-1])),
    }
    if context.manifest.replay is None or context.manifest.sites[FEATURES].width > WIDEST_REPAIR:
        return Findings(tables, summary)

    tables |= buffer.artefacts(data)
    head = repair(context, memory)
    scores_by_head = {
        "head": network[-1],
        "repaired": data.accuracies(data.logits(lambda _: head)),
        "probe": summary["probe_accuracy"][-1],
    }
    tables["repair"] = pd.DataFrame({"task": layout.tasks, **scores_by_head})
    summary["repair"] = {name: float(tables["repair"][name].mean()) for name in scores_by_head}
    weights = {"weight": head.weight.cpu(), "bias": head.bias.cpu()}
    return Findings(tables, summary, {HEAD_FILE: safetensors.torch.save(weights)})


def _probe(data: ProbeData, tasks: list[int], c: float) -> Head:
    def weights() -> dict[str, Tensor]:
        head = data.fit(tasks, data.everything, c)
        return {"weight": head.weight, "bias": head.bias}

    masks = [data.everything[task] for task in tasks]
    key = "probe", data.backbone, data.site, tasks, masks, c, data.standardise
    return Head(**data.context.cached(key, weights), cosine=False)


def _frozen_accuracy(
    context: Context, task: int, c: float, memory: int, standardise: bool
) -> float:
    """What the last checkpoint's probe would score on a task, had the backbone stayed as it was
    after that task. More classes cost accuracy even then."""
    data = ProbeData(context, context.layout.tasks[-1], FEATURES, memory, standardise, task)
    (group,) = (tasks for tasks in data.groups if task in tasks)
    logits = _probe(data, group, c)(context.activations(task, task, "test"))
    return float(data.right(task, logits).double().mean())


def _images(data: ProbeData, task: int, logits: Tensor) -> pd.DataFrame:
    rows = data.context.rows(task, "test")
    margins = margin(logits, rows.targets, data.context.layout.choices(task, data.checkpoint))
    values = (
        task,
        data.checkpoint,
        rows.ids.numpy(),
        data.right(task, logits).numpy(),
        margins.numpy(),
    )
    return pd.DataFrame(dict(zip(_IMAGE_COLUMNS, values, strict=True)))


def repair(context: Context, memory: int = 2**30, history: int = 4) -> Head:
    """A new head for the last checkpoint, with a row for each of its outputs.

    It goes through the tasks as a learner would have. When a task ends, it reads that task's
    training rows and the rows that it replayed, at that checkpoint and up to `history` before it.
    """
    layout, last = context.layout, context.layout.tasks[-1]
    width = context.manifest.sites[FEATURES].width
    history = max(1, min(history, _WIDEST_HISTORY // width))
    shared = 4 * sum(map(len, layout.classes)) * width**2 > memory // 3

    def views(now: int, masks: dict[int, Tensor]) -> Views:
        def seen_by(checkpoint: int) -> Tensor:
            parts = (context.activations(checkpoint, j, "train", rows=x) for j, x in masks.items())
            return resized(torch.cat(list(parts)).to(context.device), width)

        features = [seen_by(checkpoint) for checkpoint in range(max(0, now - history), now + 1)]
        targets = [context.rows(task, "train").targets[mask] for task, mask in masks.items()]
        return Views(features, torch.cat(targets))

    kept = remember(
        None, views(0, {0: rows_within_memory(context, 0, FEATURES, memory)}), shared=shared
    )
    for now in progress(layout.tasks[1:], "Repairing the head", "tasks"):
        current = views(now, {now: rows_within_memory(context, now, FEATURES, memory)})
        replayed = views(now, {task: context.replayed(now, task) for task in range(now)})
        kept = remember(kept, current, replayed, shared)
    heads = [layout.choices(tasks[0], last) for tasks in head_groups(layout, last)]
    head = repaired_head(kept, context.logits(last, last, "train").shape[1], heads, context.seed)
    return Head(resized(head.weight, context.width(last)), head.bias)
