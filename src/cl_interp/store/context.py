"""The one object through which every later stage reads a recorded study."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from cl_interp.devices import default_device
from cl_interp.errors import InputError, suggest
from cl_interp.features.blame import margin
from cl_interp.keys import key_of
from cl_interp.models.network import Network
from cl_interp.models.readouts import Head, Readout
from cl_interp.models.sites import FEATURES
from cl_interp.store.findings import Findings
from cl_interp.store.manifest import LOGITS, ROWS, SHARDS, Manifest, entry
from cl_interp.store.shards import Shard, Shards
from cl_interp.store.sources import Sources
from cl_interp.study.layout import Split


@dataclass(frozen=True)
class Rows:
    """The images of one split of one task, in data set order."""

    ids: Int[Tensor, " image"]
    labels: Int[Tensor, " image"]
    targets: Int[Tensor, " image"]
    """The model's output for each label."""

    def __len__(self) -> int:
        return len(self.ids)


class Context:
    """Lazy access to activations, inputs, models, readouts and a cache.

    Every checkpoint is recorded on every task, learned yet or not. Stored tensors come on the CPU.
    Only `network`, `inputs`, and the readouts of inner sites need the study itself.
    """

    def __init__(self, manifest: Manifest, shards: Shards, sources: Sources | None = None) -> None:
        self.manifest, self.layout, self.seed = manifest, manifest.layout, manifest.seed
        self.shards, self.sources, self.device = shards, sources, default_device()
        self.findings: dict[str, Findings] = {}
        """What has been found so far in this run, by the name of the stage or analysis."""
        self.code = ""
        """A key of the running analysis's source, which is part of every key in `cached`."""
        self._rows: dict[tuple[int, Split], Rows] = {}

    @classmethod
    def open(cls, folder: str | Path) -> "Context":
        """Read a run's folder without its study."""
        return cls(Manifest.read(Path(folder)), Shards(Path(folder) / SHARDS))

    @cached_property
    def key(self) -> str:
        """Changes with anything in the store or the study's settings, but for `analyses`."""
        described = self.manifest.model_dump(exclude={"analyses", "checkpoints"})
        return key_of(described, [info.key for info in self.manifest.checkpoints.values()])

    def stored(
        self, task: int, split: Split, what: str = ROWS, checkpoint: int | None = None
    ) -> list[str]:
        """The keys of one entry's shards: name them in a cache key to depend on just that entry."""
        if what not in (ROWS, LOGITS, *self.manifest.sites):
            raise InputError(
                f"The site {what!r} was not recorded. {suggest(what, self.manifest.sites)}"
            )
        if (name := entry(task, split, what, checkpoint)) not in self.manifest.shards:
            raise InputError(
                f"The store has no {split} split of task {task} at checkpoint {checkpoint}."
            )
        return self.manifest.shards[name]

    def parts(self, keys: Sequence[str], name: str, rows: Tensor | None = None) -> Iterator[Tensor]:
        """One tensor of each of these shards, if they have it. `rows`, a mask or ascending
        positions, keeps only those of the shards' consecutive rows."""
        if rows is not None and rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]
        end = 0
        for key in keys:
            for part in self._intact(key, [name]).tensors.values():
                start, end = end, end + len(part)
                yield part if rows is None else part[rows[(start <= rows) & (rows < end)] - start]

    def _intact(self, key: str, names: Sequence[str] | None = None) -> Shard:
        if key not in self.shards:
            raise InputError(
                f"{self.shards.path(key)} is missing or damaged. Run the study itself again, not "
                "just its folder, to repair it."
            )
        return self.shards.read(key, names)

    def rows(self, task: int, split: Split) -> Rows:
        """Ids, labels and targets."""
        if (task, split) not in self._rows:
            keys = self.stored(task, split)
            ids, labels = (torch.cat(list(self.parts(keys, name))) for name in ("ids", "labels"))
            self._rows[task, split] = Rows(ids, labels, self.layout.targets(labels))
        return self._rows[task, split]

    def thumbnails(self, task: int) -> UInt8[Tensor, "image colour y x"] | None:
        """Small copies of a task's test images; None if the inputs are not images."""
        parts = list(self.parts(self.stored(task, "test"), "thumbnails"))
        return torch.cat(parts) if parts else None

    def batches(
        self,
        checkpoint: int,
        task: int,
        split: Split,
        site: str = FEATURES,
        rows: Tensor | None = None,
    ) -> Iterator[Float[Tensor, "image stored width"]]:
        """A site's stored positions, a shard at a time. Batches line up across checkpoints.
        `rows` chooses images, as a mask or as ascending positions in the split."""
        return self.parts(self.stored(task, split, site, checkpoint), "values", rows)

    def activations(
        self,
        checkpoint: int,
        task: int,
        split: Split,
        site: str = FEATURES,
        rows: Tensor | None = None,
    ) -> Float[Tensor, "image width"]:
        """One vector for each image: at an inner site, the mean of its stored positions."""
        return torch.cat([h.mean(1) for h in self.batches(checkpoint, task, split, site, rows)])

    def mean(
        self, checkpoint: int, task: int, site: str = FEATURES
    ) -> Float[Tensor, "position width"]:
        """The mean at every position of a site, stored or not, over a task's training images."""
        sums = self.parts(self.stored(task, "train", site, checkpoint), "sum")
        return (sum(sums, torch.zeros(())) / len(self.rows(task, "train"))).float()

    def logits(self, checkpoint: int, task: int, split: Split) -> Float[Tensor, "image output"]:
        """The model's own logits."""
        return torch.cat(list(self.parts(self.stored(task, split, LOGITS, checkpoint), "values")))

    def predictions(self, checkpoint: int, task: int) -> Int[Tensor, " image"]:
        """The output that a checkpoint picks for each test image of a task that it has learned."""
        return self.layout.predict(self.logits(checkpoint, task, "test"), task, checkpoint)

    def right(self, checkpoint: int, task: int) -> Bool[Tensor, " image"]:
        """Which of those picks are right."""
        return self.predictions(checkpoint, task) == self.rows(task, "test").targets

    def margins(self, checkpoint: int, task: int) -> Float[Tensor, " image"]:
        """Each test image's right logit minus its strongest wrong one."""
        logits, targets = self.logits(checkpoint, task, "test"), self.rows(task, "test").targets
        return margin(logits, targets, self.layout.choices(task, checkpoint))

    def accuracy(self) -> list[list[float | None]]:
        """`[i][j]`: test accuracy on task `j` after task `i`, or None where `j > i`."""

        def score(i: int, j: int) -> float:
            return float(self.right(i, j).double().mean())

        tasks = self.layout.tasks
        return [[score(i, j) if j <= i else None for j in tasks] for i in tasks]

    def replayed(self, checkpoint: int, task: int) -> Bool[Tensor, " image"]:
        """Which of an older task's training rows were replayed while `checkpoint` was trained."""
        replay = self.manifest.replay
        ids = replay[checkpoint] if replay and task < checkpoint else []
        return torch.isin(self.rows(task, "train").ids, torch.tensor(ids, dtype=torch.long))

    def head(self, checkpoint: int) -> Head | None:
        """A checkpoint's stored head; None if it is neither affine nor cosine."""
        if (key := self.manifest.checkpoints[checkpoint].head) is None:
            return None
        shard = self._intact(key)
        return Head(shard.tensors["weight"], shard.tensors["bias"], shard.meta["cosine"])

    def readout(self, checkpoint: int, site: str = FEATURES) -> Readout | None:
        """The function from a site to the logits; None if a skip connection bypasses the site."""
        head = self.head(checkpoint) if site == FEATURES else None
        return head or self.network(checkpoint).readout(site)

    def network(self, checkpoint: int) -> Network:
        """A checkpoint's model, on `device`, with its weights frozen."""
        return self._live().network(checkpoint)

    def inputs(self, task: int, split: Split, rows: Sequence[int] | None = None) -> Tensor:
        """Inputs as the model takes them: all of a split, or those at these positions in it."""
        rows = range(len(self.rows(task, split))) if rows is None else rows
        return self._live().read(task, split, rows).inputs

    def _live(self) -> Sources:
        if self.sources is None:
            raise InputError(
                "This step needs the models and images, which the folder does not hold. Run the "
                "study itself: its study file, its `Study`, or `Recorder.run()`."
            )
        return self.sources

    def cached(self, key: Any, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Tensors kept in the store, so that a stopped run resumes. `key` is any plain values that
        tell this result from others of the same store."""
        return self.shards.cached(
            key_of(self.key, self.code, key), lambda: Shard(compute())
        ).tensors
