"""An old task at one site, seen by the checkpoint that learned it and by a later one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.features.blame import contrast_gradients
from cl_interp.features.coordinates import Coordinates, compare_coordinates
from cl_interp.keys import key_of
from cl_interp.loading.loaded_study import require_loaded
from cl_interp.metrics import ACCURACY, Metric
from cl_interp.models.heads import agree
from cl_interp.models.readouts import InContext, Readout
from cl_interp.store.manifest import LOGITS, LOSSES, ROWS
from cl_interp.store.site import Site
from cl_interp.store.store import Store
from cl_interp.store.text import ScoredText
from cl_interp.study.layout import SPLITS, Split

_SAMPLE_ROWS = 512


class PairId(NamedTuple):
    """What an account is about: the first columns of every table."""

    task: int
    site: str
    before: int
    after: int


@dataclass(frozen=True)
class Pair:
    """The subject of one account. Its task is the one that `before` had just learned."""

    site: Site
    before: int
    after: int
    metric: Metric = ACCURACY
    compared_images: ClassVar[int] = 32
    """The fewest training images on which the checkpoints' units and readouts are compared."""

    @property
    def id(self) -> PairId:
        """Its name in the tables."""
        return PairId(self.task, self.site.name, self.before, self.after)

    @property
    def store(self) -> Store:
        """The recorded study."""
        return self.site.store

    @property
    def task(self) -> int:
        """The old task."""
        return self.store.layout.task_of(self.before)

    @property
    def ends(self) -> tuple[int, int]:
        """The two checkpoints."""
        return self.before, self.after

    @property
    def span(self) -> Sequence[int]:
        """The checkpoints from `before` to `after`; just those two if `after` ends no task."""
        if self.after not in self.store.layout.tasks:
            return self.ends
        return range(self.before, self.after + 1)

    @cached_property
    def key(self) -> str:
        """Changes with the site's activations, and with the task's labels, classes and logits."""
        store, layout = self.store, self.store.layout
        shards = [store.stored(self.task, split, ROWS) for split in SPLITS]
        shards += [store.stored(self.task, "test", LOGITS, s) for s in self.span]
        shards += [store.stored(self.task, "test", LOSSES, s) for s in self.span if self.text]
        outputs = [
            (layout.columns(layout.task_of(s)), layout.choices(self.task, s)) for s in self.span
        ]
        return key_of(self.site.key, shards, outputs, layout.names, self.ends, self.metric)

    @cached_property
    def readouts(self) -> dict[int, Readout]:
        """Each checkpoint's function from the site to the logits; none if the site is bypassed."""
        span = self.span if self.site.info.cuts else ()
        found = {s: self.site.readout(s, self.task) for s in span}
        return {s: x for s, x in found.items() if x} if all(found.values()) else {}

    def readouts_on(self, split: Split, rows: Int[Tensor, " image"]) -> dict[int, Readout]:
        """The `readouts`, for the activations of these of the task's examples."""
        if not any(isinstance(x, InContext) for x in self.readouts.values()):
            return self.readouts
        inputs = require_loaded(self.site.loaded).read(self.task, split, rows.tolist()).inputs
        return {
            s: x.on(inputs) if isinstance(x, InContext) else x for s, x in self.readouts.items()
        }

    @cached_property
    def text(self) -> ScoredText | None:
        """For a language model, the whole text of which the test examples are a sample."""
        return ScoredText(self.store, self.task) if self.store.layout.vocabulary else None

    def sampling_offset(self, checkpoint: int, rows: Tensor | slice = slice(None)) -> float:
        """What to add to a mean score on these test examples, so that it stands for the whole
        test set."""
        if self.text is None:
            return 0.0
        sample = self.text.scores(checkpoint, self.store.rows(self.task, "test").ids[rows])
        return self.text.mean(checkpoint) - float(sample.double().mean())

    @cached_property
    def own(self) -> Int[Tensor, " choice"]:
        """The outputs of the task's own classes, ascending."""
        return self.store.layout.columns(self.task).unique().to(self.store.device)

    def choices(self, checkpoint: int) -> Int[Tensor, " choice"]:
        """The outputs among which a checkpoint chooses for the task's images."""
        return self.store.layout.choices(self.task, checkpoint).to(self.store.device)

    def scores(self, logits: Tensor, targets: Tensor, checkpoint: int) -> Float[Tensor, "2 image"]:
        """Each example's score among all that a checkpoint chooses from, and within the task."""
        within, choices = self.metric.score(logits, targets, self.own), self.choices(checkpoint)
        same = len(choices) == len(self.own)
        return torch.stack(
            [within if same else self.metric.score(logits, targets, choices), within]
        ).double()

    def targets(self, split: Split) -> Int[Tensor, " image"]:
        """The right output for each of the task's images."""
        return self.store.rows(self.task, split).targets.to(self.store.device)

    def training_batches(
        self, count: int, checkpoints: Sequence[int]
    ) -> Iterator[tuple[Tensor, dict[int, Tensor]]]:
        """At most `count` of the task's training images, as `Site.whole` gives them."""
        images = self.site.choose(self.task, "train", count)
        return self.site.whole(self.task, "train", images, checkpoints)

    def test_batches(
        self, checkpoints: Sequence[int]
    ) -> Iterator[tuple[Tensor, dict[int, Tensor]]]:
        """All of the task's test images, likewise."""
        images = torch.arange(len(self.store.rows(self.task, "test")))
        return self.site.whole(self.task, "test", images, checkpoints)

    def shared_units(self, checkpoint: int) -> int:
        """How many leading units a checkpoint has in common with `before`. A widening backbone
        puts its new branches after the old."""
        return min(self.site.width(self.before), self.site.width(checkpoint))

    @property
    def has_split(self) -> bool:
        """Whether the two checkpoints have the same units, so that their parts can be mixed."""
        same_width = self.site.width(self.before) == self.site.width(self.after)
        return same_width and self.coordinates[self.after].related

    @cached_property
    def _sample(self) -> tuple[Tensor, dict[int, Tensor]]:
        """The rows of a few training images, and their activations at each checkpoint."""
        count = max(_SAMPLE_ROWS // self.site.info.positions, self.compared_images)
        rows, batches = zip(*self.training_batches(count, self.span), strict=True)
        activations = {s: torch.cat([h[s] for h in batches]) for s in self.span}
        return torch.cat(rows), activations

    @cached_property
    def coordinates(self) -> dict[int, Coordinates]:
        """How each checkpoint's shared units stand to those of `before`."""
        rows, h = self._sample
        targets = self.targets("train")[rows]
        gradients = {s: torch.zeros_like(h[s]) for s in self.span} | {
            s: contrast_gradients(readout, h[s], targets, self.own)
            for s, readout in self.readouts_on("train", rows).items()
        }
        found = {self.before: Coordinates(related=True, scale=1.0)}
        for s in self.span[1:]:
            shared = self.shared_units(s)
            both, slopes = (
                torch.stack([x[self.before], x[s]])[..., :shared] for x in (h, gradients)
            )
            centred = (both - both.mean(1, keepdim=True)).flatten(1, 2)
            found[s] = compare_coordinates(centred, slopes.flatten(1, 2))
            # Later layers that are frozen undo a scale exactly, or not at all.
            if not self.reads_alike(s, found[s].scale) and self.reads_alike(s, 1.0):
                found[s] = Coordinates(related=True, scale=1.0)
        return found

    @property
    def unchanged_units(self) -> int:
        """How many leading units have the same values at both checkpoints."""
        old, new = (self._sample[1][s][..., : self.shared_units(self.after)] for s in self.ends)
        same = (new - old).abs().flatten(0, 1).amax(0) <= 1e-4 * old.abs().max()
        return int(same.cumprod(0).sum())

    @torch.no_grad()
    def reads_alike(self, checkpoint: int, scale: float) -> bool:
        """Whether, for the task's own classes, a checkpoint's readout is that of `before`, given
        activations that are `scale` times as large."""
        if not self.readouts:
            return False

        def logits(s: int, factor: float) -> Tensor:
            if (s, factor) not in self._logits:
                readout = self.readouts_on("train", self._sample[0])[s]
                self._logits[s, factor] = readout(factor * self._sample[1][self.before])[
                    :, self.own
                ]
            return self._logits[s, factor]

        return agree(logits(checkpoint, scale), logits(self.before, 1.0))

    @cached_property
    def _logits(self) -> dict[tuple[int, float], Tensor]:
        return {}


def pairs_at(sites: Sequence[Site], metric: Metric = ACCURACY) -> list[Pair]:
    """Every pair that the study asks about, at each of these sites."""
    compared = sites[0].store.manifest.pairs if sites else []
    return [Pair(site, before, after, metric) for before, after in compared for site in sites]
