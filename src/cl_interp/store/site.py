"""One site's activations, across all checkpoints and tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.data.sampling import shuffled
from cl_interp.keys import key_of
from cl_interp.loading.loaded_study import LoadedStudy, require_loaded
from cl_interp.models.axes import resized
from cl_interp.models.model import SiteInfo
from cl_interp.models.readouts import Readout, widened
from cl_interp.models.sites import FEATURES
from cl_interp.store.store import Store
from cl_interp.study.layout import SPLITS, Split

OUTLYING = 5.0
"""An image is an outlier if it lies this many times as far out as nine in ten of its split do."""

LOGITS_AT_ONCE = 2**25

Selection = dict[int, Tensor]
"""For each of some tasks, ascending positions of images in one of its splits."""


@dataclass(frozen=True)
class Stored:
    """What the store holds of some images at one checkpoint."""

    values: Float[Tensor, "image stored width"]
    positions: Int[Tensor, "image stored"]
    """Where in the image each value is from; 0 for a mean over the positions."""


class Site:
    """Reads a site from the store or, for positions that the store lacks, from the models. The
    activations of a narrower checkpoint are padded with zeros."""

    def __init__(self, store: Store, name: str, loaded: LoadedStudy | None = None) -> None:
        self.store, self.name, self.loaded = store, name, loaded
        self._inliers: dict[tuple[int, Split], Tensor] = {}

    @property
    def info(self) -> SiteInfo:
        """Its positions, width and grid."""
        return self.store.manifest.sites[self.name]

    def width(self, checkpoint: int) -> int:
        """How many of its units a checkpoint has."""
        return self.store.width(checkpoint, self.name)

    def own_readout(self, checkpoint: int, task: int | None = None) -> Readout | None:
        """The function from a checkpoint's own units to its logits on a task's images; None if a
        skip connection bypasses the site."""
        head = self.store.head(checkpoint) if self.name == FEATURES else None
        if head is not None:
            return head.to(self.store.device)
        return require_loaded(self.loaded).model(checkpoint, task).readout(self.name)

    def readout(self, checkpoint: int, task: int | None = None) -> Readout | None:
        """The same, from padded activations."""
        own = self.own_readout(checkpoint, task)
        return own and widened(own, self.width(checkpoint), self.info.width)

    @property
    def checkpoints(self) -> range:
        """The ids of the checkpoints that end a task."""
        return self.store.layout.tasks

    @cached_property
    def key(self) -> str:
        """Changes with the site's stored activations, and with the seed that samples them."""
        shards = [
            self.store.stored(task, split, self.name, checkpoint)
            for task in self.store.layout.tasks
            for split in SPLITS
            for checkpoint in self.checkpoints
        ]
        return key_of(shards, self.info, self.store.seed)

    @cached_property
    def stored_count(self) -> int:
        """How many positions of each image the store holds."""
        return next(self.store.batches(0, 0, "test", self.name)).shape[1]

    def inliers(self, task: int, split: Split) -> Int[Tensor, " image"]:
        """The images that are outliers at no checkpoint. Nothing is fitted to the others."""
        if (task, split) not in self._inliers:
            far = torch.stack([self._outliers(s, task, split) for s in self.checkpoints]).any(0)
            self._inliers[task, split] = (~far).nonzero()[:, 0]
        return self._inliers[task, split]

    def _outliers(self, checkpoint: int, task: int, split: Split) -> Tensor:
        centre, parts = None, []
        for h in self.store.batches(checkpoint, task, split, self.name):
            centre = h[:128].flatten(0, 1).median(0).values if centre is None else centre
            # A few huge tokens are usual in a transformer, and do not make an image an outlier.
            parts.append((h - centre).norm(dim=2).median(1).values)
        distances = torch.cat(parts)
        usual = distances.quantile(0.9, interpolation="lower")
        return (distances > OUTLYING * usual) & (usual > 0)

    def choose(self, task: int, split: Split, count: int) -> Int[Tensor, " image"]:
        """A seeded choice of at most `count` inliers, ascending."""
        return self.in_random_order(task, split, self.inliers(task, split))[:count].sort().values

    def in_random_order(self, task: int, split: Split, images: Tensor) -> Int[Tensor, " image"]:
        """A seeded shuffle, in which the tokens of a window stay together."""
        if (groups := self.store.rows(task, split).groups) is None:
            return images[shuffled(len(images), self.store.seed)]
        lots = shuffled(int(groups[-1]) + 1, self.store.seed)
        return images[lots[groups[images]].argsort(stable=True)]

    def select(self, tasks: Sequence[int], split: Split, rows: int) -> Selection:
        """A choice of images, evenly from the tasks, whose stored rows are at most `rows`."""
        tasks = [task for task in tasks if task in self.store.manifest.distinct_tasks] or tasks
        each = max(rows // (self.stored_count * len(tasks)), 2)
        return {task: self.choose(task, split, each) for task in tasks}

    def stored(self, checkpoint: int, split: Split, images: Selection) -> Stored:
        """The stored positions of some images."""
        store = self.store

        def gathered(name: str) -> list[Tensor]:
            keys = {task: store.stored(task, split, self.name, checkpoint) for task in images}
            return [x for task in images for x in store.parts(keys[task], name, images[task])]

        values = resized(torch.cat(gathered("values")).to(store.device), self.info.width)
        places = gathered("positions") if self.info.positions > 1 else []
        positions = torch.cat(places) if places else torch.zeros(values.shape[:2])
        return Stored(values, positions.to(store.device, torch.long))

    def whole(
        self, task: int, split: Split, images: Int[Tensor, " image"], checkpoints: Sequence[int]
    ) -> Iterator[tuple[Tensor, dict[int, Tensor]]]:
        """Batches of a task's images, with each checkpoint's activations at every position."""
        if self.info.positions == 1 and self.name in self.store.manifest.sites:
            size = max(2**24 // (len(checkpoints) * self.info.width), 1)
            for rows in self._batches(task, split, images, min(size, 4096)):
                yield rows, {s: self.stored(s, split, {task: rows}).values for s in checkpoints}
            return
        loaded = require_loaded(self.loaded)
        models = {s: loaded.model(s, task) for s in checkpoints}
        for rows in images.split(models[checkpoints[-1]].batch_size):
            inputs = loaded.read(task, split, rows.tolist()).inputs
            with torch.no_grad():
                whole = {s: x.upto(self.name)(inputs).float() for s, x in models.items()}
            yield rows, {s: resized(h, self.info.width) for s, h in whole.items()}

    def _batches(self, task: int, split: Split, images: Tensor, size: int) -> Sequence[Tensor]:
        """Tokens come in whole windows, few enough for their logits to be held."""
        if (groups := self.store.rows(task, split).groups) is None:
            return images.split(size)
        sizes = groups[images].unique_consecutive(return_counts=True)[1]
        starts = sizes.cumsum(0) - sizes
        batch = starts // min(size, max(LOGITS_AT_ONCE // self.store.layout.vocabulary, 1))
        return images.tensor_split(starts[1:][batch.diff() > 0])


def studied_sites(store: Store, loaded: LoadedStudy | None = None) -> list[Site]:
    """The sites that get dictionaries and accounts: none if no checkpoints are compared."""
    manifest = store.manifest
    return [Site(store, name, loaded) for name in manifest.studied] if manifest.pairs else []
