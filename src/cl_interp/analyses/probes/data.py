"""One checkpoint's activations on the tasks that it has learned, for fitting and scoring heads."""

from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from cl_interp.analyses.probes.logistic import fit_probe, fit_standardised_probe
from cl_interp.data.sampling import shuffled
from cl_interp.features.regression import MOST_AXES
from cl_interp.models.readouts import Head
from cl_interp.store.context import Context
from cl_interp.study.layout import Layout


def head_groups(layout: Layout, checkpoint: int) -> list[list[int]]:
    """The tasks learned so far, grouped by the outputs that they choose among."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for task in range(checkpoint + 1):
        groups.setdefault(tuple(layout.choices(task, checkpoint).tolist()), []).append(task)
    return list(groups.values())


def rows_within_memory(context: Context, task: int, site: str, memory: int) -> Tensor:
    """A mask of a task's training rows: all, or its share of those that fit in `memory` bytes.
    Fitting holds each row twice, and a few numbers for each class. Very wide sites get fewer, as
    in any regression."""
    classes = sum(map(len, context.layout.classes))
    width = context.manifest.sites[site].width
    rows = memory // (4 * (2 * width + 3 * classes))
    rows = min(rows, MOST_AXES) if width > MOST_AXES else rows
    order = shuffled(len(context.rows(task, "train")), context.seed)
    total = sum(len(context.rows(other, "train")) for other in context.layout.tasks)
    return order < max(1, rows * len(order) // total)


class ProbeData:
    """Tasks that share outputs share a head, which so chooses as the network does.

    With `backbone`, the activations are that checkpoint's, as if it had stayed frozen.
    """

    def __init__(
        self,
        context: Context,
        checkpoint: int,
        site: str,
        memory: int,
        standardise: bool = True,
        backbone: int | None = None,
    ) -> None:
        self.standardise, self.backbone = standardise, checkpoint if backbone is None else backbone
        self.context, self.checkpoint, self.site = context, checkpoint, site
        self.tasks = range(checkpoint + 1)
        self.groups = head_groups(context.layout, checkpoint)
        self.outputs = max(int(context.layout.columns(task).max()) for task in self.tasks) + 1
        self.everything = [rows_within_memory(context, task, site, memory) for task in self.tasks]

    def fit(self, tasks: Sequence[int], masks: Sequence[Tensor], c: float) -> Head:
        """A probe on these tasks' training rows."""
        fit: Callable[..., Head] = fit_standardised_probe if self.standardise else fit_probe
        return fit(*self.sample(tasks, masks), self.outputs, c=c)

    def sample(self, tasks: Sequence[int], masks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The activations and targets of these tasks' training rows. `masks` has every task's."""
        context = self.context
        h = [context.activations(self.backbone, j, "train", self.site, masks[j]) for j in tasks]
        targets = [context.rows(j, "train").targets[masks[j]] for j in tasks]
        return torch.cat(h).to(context.device), torch.cat(targets).to(context.device)

    @cached_property
    def _test(self) -> list[Tensor]:
        read = self.context.activations
        return [read(self.backbone, task, "test", self.site) for task in self.tasks]

    def logits(self, fit: Callable[[list[int]], Head]) -> list[Tensor]:
        """Each task's test logits, under the head that `fit` gives for its group."""
        logits = {}
        for tasks in self.groups:
            head = fit(tasks)
            for task in tasks:
                logits[task] = head(self._test[task].to(head.weight)).cpu()
        return [logits[task] for task in self.tasks]

    def right(self, task: int, logits: Tensor) -> Tensor:
        """Which of a task's test images these logits get right."""
        picked = self.context.layout.predict(logits, task, self.checkpoint)
        return picked == self.context.rows(task, "test").targets

    def accuracies(self, logits: Sequence[Tensor]) -> list[float]:
        """Each task's test accuracy."""
        return [float(self.right(*pair).double().mean()) for pair in enumerate(logits)]

    def score(self, fit: Callable[[list[int]], Head]) -> float:
        """The mean accuracy over tasks of the heads that `fit` gives."""
        return fmean(self.accuracies(self.logits(fit)))
