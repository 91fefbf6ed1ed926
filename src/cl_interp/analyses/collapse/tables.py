"""Collapse at every checkpoint, from the training images in the store, a shard at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from math import nan

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cl_interp.analyses.collapse.geometry import (
    active_split,
    mean_spectrum,
    nearest_mean,
    neural_collapse,
    signal_to_noise,
)
from cl_interp.analyses.moments import (
    Moments,
    class_moments,
    effective_rank,
    joined,
    pooled,
    rank,
    ratio,
)
from cl_interp.analyses.samples import control
from cl_interp.metrics import predict
from cl_interp.models.sites import FEATURES
from cl_interp.progress import progress
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings

_WIDEST_SCATTER = 1024


def compute(context: Context, site: str, decay: float | None) -> Findings:
    """The tables `measures`, `classes`, `ranks` and `spectrum`."""
    parts: dict[str, list[pd.DataFrame]] = {}
    for checkpoint in progress(context.layout.tasks, "Measuring collapse", "checkpoints"):
        activations = _Activations(context, checkpoint, site)
        seen = activations.moments([None] * (checkpoint + 1))
        measures = [*activations.measures("all", seen)]
        for images, masks in _buffer_subsets(context, checkpoint).items():
            old = activations.moments(masks)
            measures += activations.measures(images, old, masks)
        tables = {"measures": pd.DataFrame(measures), "classes": activations.classes(seen)}
        for name, table in (tables | _ranks(seen)).items():
            table.insert(0, "checkpoint", checkpoint)
            parts.setdefault(name, []).append(table)
    tables = {name: pd.concat(frames, ignore_index=True) for name, frames in parts.items()}
    tables["measures"] = tables["measures"].astype({"task": "Int64"})
    if decay is not None:
        age = tables["classes"].eval("checkpoint - task")
        tables["classes"]["decay"] = (decay ** age.clip(lower=1).sub(1)).where(age > 0)
    return Findings(tables)


def _buffer_subsets(context: Context, checkpoint: int) -> dict[str, list[Tensor]]:
    """Masks over each old task's training rows."""
    replayed = [context.replayed(checkpoint, task) for task in range(checkpoint)]
    if not any(mask.any() for mask in replayed):
        return {}
    return {
        "replayed": replayed,
        "unreplayed": [~mask for mask in replayed],
        "control": [control(context, checkpoint, task) for task in range(checkpoint)],
    }


class _Activations:
    """One checkpoint's activations on the training images. A class is known by its task and label,
    so each domain has means of its own."""

    def __init__(self, context: Context, checkpoint: int, site: str) -> None:
        self.context, self.layout = context, context.layout
        self.checkpoint, self.site = checkpoint, site
        self.head = context.head(checkpoint) if site == FEATURES else None

    def batches(self, task: int, mask: Tensor | None, values: Tensor) -> Iterator[list[Tensor]]:
        """The activations of the rows in `mask`, each batch beside its rows of `values`."""
        batches = self.context.batches(self.checkpoint, task, "train", self.site, mask)
        values, start = values if mask is None else values[mask], 0
        for stored in batches:
            rows = slice(start, start := start + len(stored))
            yield [x.to(self.context.device) for x in (stored.mean(1), values[rows])]

    def moments(self, masks: Sequence[Tensor | None]) -> list[Moments]:
        """Those of each task's rows in its mask. NC1 needs the scatter only within the span of the
        means, which at a wide site is worth a second pass."""

        def of(task: int, basis: Tensor | None) -> Moments:
            batches = self.batches(task, masks[task], self._places(task))
            count = len(self.layout.classes[task])
            return pooled(class_moments(h, y, count, basis) for h, y in batches)

        width, tasks, basis = (
            self.context.width(self.checkpoint, self.site),
            range(len(masks)),
            None,
        )
        if width > _WIDEST_SCATTER:
            no_axes = torch.zeros(width, 0, dtype=torch.float64, device=self.context.device)
            basis = torch.linalg.qr(torch.cat([of(task, no_axes).means for task in tasks]).T).Q
        return [of(task, basis) for task in tasks]

    def means(self, task: int) -> Tensor:
        """The class means alone, which cost far less. They are NaN for a class with no image."""
        members = one_hot(self._places(task), len(self.layout.classes[task])).double()
        parts = (x.T @ h.double() for h, x in self.batches(task, None, members / members.sum(0)))
        return torch.stack(list(parts)).sum(0)

    def _places(self, task: int) -> Tensor:
        labels, order = torch.tensor(self.layout.classes[task]).sort()
        return order[torch.searchsorted(labels, self.context.rows(task, "train").labels)]

    def measures(
        self, images: str, moments: list[Moments], masks: list[Tensor] | None = None
    ) -> Iterator[dict]:
        """A row for each task, and one, with no task, for all their classes together."""
        tasks = range(len(moments))
        scopes: dict[int | None, Moments] = {None: joined(moments), **dict(enumerate(moments))}
        columns: dict[int | None, Tensor] = {task: self.layout.columns(task) for task in tasks}
        # Separate heads never compete, so NC3 and NC4 mean nothing across them.
        if self.layout.scenario != "task" or len(tasks) == 1:
            columns[None] = torch.cat(list(columns.values()))
        agreed: Counter[int | None] = Counter()
        for task in tasks:
            logits = self.context.logits(self.checkpoint, task, "train")
            for h, z in self.batches(task, masks[task] if masks else None, logits):
                for scope in columns.keys() & {task, None}:
                    outputs = columns[scope].to(z.device)
                    nearest = outputs[nearest_mean(h, scopes[scope])]
                    agreed[scope] += int((predict(z, outputs) == nearest).sum())
        for scope, of in scopes.items():
            count, classes = int(of.counts.sum()), int(of.present.sum())
            rows = self.head.weight[columns[scope]] if self.head and scope in columns else None
            yield {
                "task": scope,
                "images": images,
                "count": count,
                "classes": classes,
                **asdict(neural_collapse(of, rows)),
                "nc4": ratio(agreed[scope], count) if scope in columns and classes > 1 else nan,
                "snr": signal_to_noise(of),
            }

    def classes(self, learned: list[Moments]) -> pd.DataFrame:
        """A row for each class that has training images, learned yet or not."""
        now = self.checkpoint
        table = pd.DataFrame(
            {
                "task": task,
                "label": label,
                "name": self.layout.names[label],
                "status": "old" if task < now else "current" if task == now else "unseen",
            }
            for task, labels in enumerate(self.layout.classes)
            for label in labels
        )
        seen, current = joined(learned), learned[now]
        unseen = map(self.means, self.layout.tasks[now + 1 :])
        means = torch.cat([seen.means.where(seen.present[:, None], nan), *unseen])
        split = active_split(means, current.means[current.present])
        norms = (means - seen.means[seen.present].mean(0)).norm(dim=1)
        values = {name: x.cpu().numpy() for name, x in ({"norm": norms} | vars(split)).items()}
        return table.assign(**values).dropna(subset="norm")


def _ranks(moments: list[Moments]) -> dict[str, pd.DataFrame]:
    means = [part.means[part.present] for part in moments]
    classes, width = sum(map(len, means)), means[0].shape[1]
    ranks, spectra = [], []
    for centring, sets in {"global": [torch.cat(means)], "per task": means}.items():
        values, bound = mean_spectrum(*sets).cpu(), min(classes - len(sets), width)
        ranks.append((centring, bound, rank(values), effective_rank(values)))
        spectra += [(centring, *pair) for pair in enumerate(values[: max(bound, 1)].tolist(), 1)]
    return {
        "ranks": pd.DataFrame(ranks, columns=["centring", "bound", "rank", "effective_rank"]),
        "spectrum": pd.DataFrame(spectra, columns=["centring", "place", "singular_value"]),
    }
