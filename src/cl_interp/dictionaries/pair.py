"""An old task at one site, seen by the checkpoint that learned it and by a later one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.keys import key_of
from cl_interp.store.context import Context
from cl_interp.store.manifest import LOGITS, ROWS, SiteInfo
from cl_interp.study.layout import SPLITS, Split

Selection = dict[int, Tensor]
"""For each of some tasks, ascending positions of images in one of its splits."""


@dataclass(frozen=True)
class Pair:
    """The subject of one account. Its task is the one that `before` had just learned."""

    context: Context
    site: str
    before: int
    after: int

    @property
    def task(self) -> int:
        """The old task."""
        return self.before

    @property
    def ends(self) -> tuple[int, int]:
        """The two checkpoints."""
        return self.before, self.after

    @property
    def span(self) -> range:
        """The checkpoints from `before` to `after`, which are also the tasks that they learned."""
        return range(self.before, self.after + 1)

    @property
    def info(self) -> SiteInfo:
        """The site's shape."""
        return self.context.manifest.sites[self.site]

    @cached_property
    def key(self) -> str:
        """Changes with the stored activations of this pair, and with no others."""
        context = self.context
        shards = [
            context.stored(task, split, what, None if what == ROWS else checkpoint)
            for task in self.span
            for split in SPLITS
            for what in (ROWS, LOGITS, self.site)
            for checkpoint in self.span
        ]
        layout = context.layout
        outputs = [(layout.columns(task), layout.choices(self.task, task)) for task in self.span]
        return key_of(shards, outputs, self.ends, context.seed)

    @cached_property
    def means(self) -> dict[int, Float[Tensor, "position width"]]:
        """Each checkpoint's mean on the old task, at every position."""
        mean = self.context.mean
        return {s: mean(s, self.task, self.site).to(self.context.device) for s in self.span}

    @cached_property
    def stored_count(self) -> int:
        """How many positions of each image the store holds."""
        return next(self.context.batches(self.before, self.task, "test", self.site)).shape[1]

    def select(self, tasks: Sequence[int], split: Split, rows: int) -> Selection:
        """A seeded choice of images, evenly from the tasks, that gives about this many rows."""
        random = torch.Generator().manual_seed(self.context.seed)
        each = max(rows // (self.stored_count * len(tasks)), 2)
        sizes = {task: len(self.context.rows(task, split)) for task in tasks}
        return {
            t: torch.randperm(n, generator=random)[:each].sort().values for t, n in sizes.items()
        }

    def stored(
        self, checkpoint: int, split: Split, images: Selection, centred: bool = True
    ) -> Float[Tensor, "image stored width"]:
        """The stored positions of some images, `centred` on the old task's mean at each."""
        context, mean = self.context, self.means[checkpoint]

        def gathered(name: str) -> list[Tensor]:
            keys = {task: context.stored(task, split, self.site, checkpoint) for task in images}
            return [x for t in images for x in context.parts(keys[t], name, images[t])]

        values, places = torch.cat(gathered("values")).to(mean.device), gathered("positions")
        if not centred:
            return values
        return values.sub_(mean[torch.cat(places)] if places and len(mean) > 1 else mean.mean(0))

    def rows(
        self, split: Split, images: Selection, centred: bool = True
    ) -> Float[Tensor, "row 2 width"]:
        """The stored positions at both ends, as a crosscoder reads them."""
        return torch.stack([self.stored(s, split, images, centred) for s in self.ends], 2).flatten(
            0, 1
        )

    def whole(
        self, split: Split, images: Int[Tensor, " image"], checkpoints: Sequence[int]
    ) -> Iterator[tuple[Tensor, dict[int, Tensor]]]:
        """Batches of the old task's images, with each checkpoint's activations at every position.
        They come from the store if it holds them, and otherwise from the models."""
        context, site = self.context, self.site
        if self.stored_count == self.info.positions == 1:
            parts = {s: context.batches(s, self.task, split, site, images) for s in checkpoints}
            start = 0
            for batch in zip(*parts.values(), strict=True):
                rows, start = images[start : start + len(batch[0])], start + len(batch[0])
                if len(rows):
                    yield rows, {s: h.to(context.device) for s, h in zip(parts, batch, strict=True)}
            return
        networks = {s: context.network(s) for s in checkpoints}
        for rows in images.split(networks[self.after].batch_size):
            inputs = context.inputs(self.task, split, rows.tolist())
            with torch.no_grad():
                whole = {s: network.upto(site)(inputs).float() for s, network in networks.items()}
            yield rows, whole


def pairs(context: Context) -> list[Pair]:
    """Every pair that the study asks about."""
    manifest = context.manifest
    return [Pair(context, site, *ends) for ends in manifest.pairs for site in manifest.studied]
