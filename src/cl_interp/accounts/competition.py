"""How much of the competition between tasks a refitted head would remove."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cl_interp.features.regression import Affine, RidgeRegression
from cl_interp.keys import key_of
from cl_interp.metrics import Metric
from cl_interp.models.sites import FEATURES
from cl_interp.store.site import Site
from cl_interp.store.store import Store

ROWS, ROWS_PER_CLASS = 2**13, 32


@dataclass(frozen=True)
class RefittedCompetition:
    """An account's competition, had the later checkpoint a least-squares head on all its tasks."""

    refitted: float
    frozen: float
    """With the earlier checkpoint's backbone: what more classes cost when nothing is forgotten."""


class RefittedHeads:
    """Fits each head once, however many accounts use it."""

    def __init__(self, store: Store, metric: Metric) -> None:
        self._store, self._metric = store, metric
        self._heads: dict[tuple[int, int], Affine] = {}

    @cached_property
    def _site(self) -> Site:
        return Site(self._store, FEATURES)

    @cached_property
    def key(self) -> str:
        """Changes with what the heads are fitted to."""
        store = self._store
        return key_of(self._site.key, [store.stored(task, "train") for task in store.layout.tasks])

    def competition(self, before: int, after: int) -> RefittedCompetition:
        """For the task that `before` had just learned."""
        store, task = self._store, before
        gap = self._gap(store.logits(before, task, "test"), task, before)

        def with_backbone(checkpoint: int) -> float:
            features = store.activations(checkpoint, task, "test").to(store.device)
            return self._gap(self._head(checkpoint, after)(features).cpu(), task, after) - gap

        return RefittedCompetition(with_backbone(after), with_backbone(before))

    def _gap(self, logits: Tensor, task: int, checkpoint: int) -> float:
        """The score among the task's own classes, minus that among all that have been seen."""
        layout, targets = self._store.layout, self._store.rows(task, "test").targets
        own, seen = layout.columns(task).unique(), layout.choices(task, checkpoint)
        score = self._metric.score
        return float((score(logits, targets, own) - score(logits, targets, seen)).mean())

    def _head(self, checkpoint: int, last: int) -> Affine:
        """A head on a checkpoint's features, for the classes of the tasks up to `last`."""
        if (checkpoint, last) not in self._heads:
            store, tasks = self._store, range(last + 1)
            sizes = {task: len(store.layout.classes[task]) for task in tasks}
            each = max(ROWS // sum(sizes.values()), ROWS_PER_CLASS)
            images = {t: self._site.choose(t, "train", each * size) for t, size in sizes.items()}
            features = self._site.stored(checkpoint, "train", images).values[:, 0]
            features = features[:, : store.width(checkpoint)]
            targets = torch.cat([store.rows(t, "train").targets[x] for t, x in images.items()])
            outputs = int(store.layout.choices(0, last).max()) + 1
            wanted = torch.nn.functional.one_hot(targets, outputs).to(features)
            self._heads[checkpoint, last] = RidgeRegression(features).fit(wanted).predict
        return self._heads[checkpoint, last]
