"""How much of the competition between tasks a refitted head would remove."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cl_interp.accounts.pair import is_right
from cl_interp.features.regression import Affine, Ridge
from cl_interp.models.sites import FEATURES
from cl_interp.store.context import Context
from cl_interp.store.site import Site

ROWS, ROWS_PER_CLASS = 2**13, 32


@dataclass(frozen=True)
class RefittedCompetition:
    """An account's competition, had the later checkpoint a least-squares head on all its tasks."""

    refitted: float
    frozen: float
    """With the earlier checkpoint's backbone: what more classes cost when nothing is forgotten."""


class RefittedHeads:
    """Fits each head once, however many accounts use it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._heads: dict[tuple[int, int], Affine] = {}

    @cached_property
    def _site(self) -> Site:
        return Site(self._context, FEATURES)

    def competition(self, before: int, after: int) -> RefittedCompetition:
        """For the task that `before` had just learned."""
        context, task = self._context, before
        gap = self._gap(context.logits(before, task, "test"), task, before)

        def with_backbone(checkpoint: int) -> float:
            features = context.activations(checkpoint, task, "test").to(context.device)
            return self._gap(self._head(checkpoint, after)(features).cpu(), task, after) - gap

        return RefittedCompetition(with_backbone(after), with_backbone(before))

    def _gap(self, logits: Tensor, task: int, checkpoint: int) -> float:
        """Accuracy among the task's own classes, minus accuracy among all that have been seen."""
        layout, targets = self._context.layout, self._context.rows(task, "test").targets
        own, seen = layout.columns(task).unique(), layout.choices(task, checkpoint)
        return float((is_right(logits, targets, own) - is_right(logits, targets, seen)).mean())

    def _head(self, checkpoint: int, last: int) -> Affine:
        """A head on a checkpoint's features, for the classes of the tasks up to `last`."""
        if (checkpoint, last) not in self._heads:
            context, tasks = self._context, range(last + 1)
            sizes = {task: len(context.layout.classes[task]) for task in tasks}
            each = max(ROWS // sum(sizes.values()), ROWS_PER_CLASS)
            images = {t: self._site.choose(t, "train", each * size) for t, size in sizes.items()}
            features = self._site.stored(checkpoint, "train", images).values[:, 0]
            targets = torch.cat([context.rows(t, "train").targets[x] for t, x in images.items()])
            outputs = int(context.layout.choices(0, last).max()) + 1
            wanted = torch.nn.functional.one_hot(targets, outputs).to(features)
            self._heads[checkpoint, last] = Ridge(features).fit(wanted).predict
        return self._heads[checkpoint, last]
