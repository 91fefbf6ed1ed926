"""One kernel at one checkpoint, applied to a study's images. Its results are kept in the store."""

import glob
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cl_interp.analyses.ntk.drift import Modes
from cl_interp.analyses.ntk.growth import grown_kernel, padded
from cl_interp.analyses.ntk.head import HeadKernel
from cl_interp.analyses.ntk.risk import regression_targets, typical_gap
from cl_interp.analyses.ntk.settings import Settings
from cl_interp.analyses.ntk.tangent import NetworkKernel
from cl_interp.analyses.samples import sampled_test_rows
from cl_interp.data.sampling import shuffled
from cl_interp.store.context import Context
from cl_interp.study.layout import Split

_RECENT = 4
"""How many of the latest tasks are forecast beside the first, so that time is linear in tasks."""

Chosen = Sequence[tuple[int, Tensor]]
"""Tasks, each with positions in one of its splits."""


class Boundary:
    """The step from checkpoint `now` to the next. The last checkpoint has modes but no forecast."""

    def __init__(self, context: Context, settings: Settings, kind: str, now: int) -> None:
        self.context, self.settings, self.kind, self.now = context, settings, kind, now
        layout = context.layout
        self.next = min(now + 1, layout.tasks[-1])
        self.outputs = max(int(layout.columns(task).max()) for task in range(self.next + 1)) + 1
        followed = sorted({0, *range(now + 1)[-_RECENT:]})
        self.old = [(task, self._test_rows(task)) for task in followed]

    def logits(self, checkpoint: int, split: Split, chosen: Chosen) -> Tensor:
        """A checkpoint's stored logits, with the head grown for the next task."""
        parts = [self.context.logits(checkpoint, task, split)[rows] for task, rows in chosen]
        return padded(torch.cat(parts).float(), self.outputs)

    def forecast(self) -> dict[str, Tensor]:
        """For the rows of `old`: their `ids`, forecast `drift` and squared `coupling` per new
        image; and `goal`, the new task's mean target."""
        s = self.settings
        key = "ntk forecast", self.kind, self.now, s.parameters, s.images, s.ridge, s.loss
        return self.context.cached(key, self._forecast)

    def modes(self) -> Modes:
        """The modes of the first task's test images, on its own outputs."""
        settings, columns = self.settings, self.context.layout.columns(0).tolist()

        def find() -> dict[str, Tensor]:
            modes = self._kernel.modes(self._inputs("test", self.old[:1]), settings.modes, columns)
            return vars(modes) | {"repeats": torch.tensor([modes.repeats])}

        key = "ntk modes", self.kind, self.now, settings.parameters, settings.images, settings.modes
        found = self.context.cached(key, find)
        return Modes(found["values"], found["vectors"], int(found["repeats"]))

    @cached_property
    def squared(self) -> bool:
        """Whether the run was trained with squared loss, which makes outputs sum to 1."""
        if self.settings.loss is not None:
            return self.settings.loss == "squared"
        logits = self.context.logits(self.now, self.now, "train")
        sums = logits[:, self.context.layout.choices(self.now, self.now)].sum(1)
        return bool((sums - 1).abs().mean() < 0.2 and logits.nan_to_num(neginf=0).std() < 1)

    def _forecast(self) -> dict[str, Tensor]:
        context, layout, now = self.context, self.context.layout, self.now
        chosen = self._training_rows()
        outputs = self.logits(now, "train", chosen)
        targets = torch.cat([context.rows(task, "train").targets[rows] for task, rows in chosen])
        trained = torch.cat(
            [
                torch.zeros(len(rows), self.outputs).index_fill(1, layout.choices(task, now + 1), 1)
                for task, rows in chosen
            ]
        ).bool()
        own, gap = context.logits(now, now, "train"), None
        if not self.squared:
            gap = typical_gap(own, context.rows(now, "train").targets, layout.choices(now, now))
        goal = regression_targets(outputs, targets, trained, gap)
        old, new = self._inputs("test", self.old), self._inputs("train", chosen)
        residuals, mask = (outputs - goal).to(context.device), trained.to(context.device)
        return {
            "ids": torch.cat([context.rows(task, "test").ids[rows] for task, rows in self.old]),
            "drift": self._kernel.forecast(old, new, residuals, self.settings.ridge, mask),
            "coupling": self._kernel.coupling(old, new, mask).float() / len(new),
            "goal": (goal * trained).sum(0) / trained.sum(0),
        }

    def _test_rows(self, task: int) -> Tensor:
        count = (
            len(self.context.rows(task, "test")) if self.kind == "head" else self.settings.images
        )
        return sampled_test_rows(self.context, task, count)

    def _training_rows(self) -> Chosen:
        """The next task's rows and those that it replays. A sample is up to half replayed."""
        context, new = self.context, self.now + 1
        masks = [context.replayed(new, task) for task in range(new)]
        replayed, fresh = torch.cat(masks).nonzero()[:, 0], len(context.rows(new, "train"))
        count = fresh
        if self.kind == "network":
            replayed = replayed[shuffled(len(replayed), context.seed)[: self.settings.images // 2]]
            count = self.settings.images - len(replayed)
        kept = (
            torch.cat(masks).fill_(False).index_fill(0, replayed, True).split(list(map(len, masks)))
        )
        chosen = [(task, mask.nonzero()[:, 0]) for task, mask in enumerate(kept) if mask.any()]
        return [*chosen, (new, shuffled(fresh, context.seed)[:count].sort().values)]

    def _inputs(self, split: Split, chosen: Chosen) -> Tensor:
        context = self.context
        if self.kind == "network":
            return torch.cat([context.inputs(task, split, rows.tolist()) for task, rows in chosen])
        h = torch.cat([context.activations(self.now, j, split, rows=x) for j, x in chosen])
        head = context.head(self.now)
        return (normalize(h) if head and head.cosine else h).to(context.device)

    @cached_property
    def _kernel(self) -> HeadKernel | NetworkKernel:
        if self.kind == "head":
            heads = [self.context.head(i) for i in (self.now, self.next)]
            return HeadKernel(self.outputs, any(head is None or head.bias.any() for head in heads))
        parameters = self.settings.parameters
        patterns = self._changed() or ["*"] if parameters is None else parameters
        return grown_kernel(self.context.network(self.now), self.outputs, patterns)

    def _changed(self) -> list[str]:
        other = self.next if self.next > self.now else max(self.now - 1, 0)
        mine, theirs = (
            dict(self.context.network(i).model.named_parameters()) for i in (self.now, other)
        )
        return [
            glob.escape(name)
            for name, x in mine.items()
            if name not in theirs or not torch.equal(x, theirs[name])
        ]
