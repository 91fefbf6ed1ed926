"""A recorded study's activations, logits and labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from cl_interp.devices import default_device
from cl_interp.errors import InputError, suggest
from cl_interp.models.readouts import Head
from cl_interp.models.sites import FEATURES
from cl_interp.store.manifest import LOGITS, ROWS, SHARDS, Manifest, entry
from cl_interp.store.shards import Shard, Shards
from cl_interp.study.layout import Layout, Split


@dataclass(frozen=True)
class Rows:
    """The images of one split of one task, in data set order."""

    ids: Int[Tensor, " image"]
    labels: Int[Tensor, " image"]
    targets: Int[Tensor, " image"]
    """The model's output for each label."""
    groups: Int[Tensor, " image"] | None = None
    """For tokens, the number of each one's window."""

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False, repr=False)
class Store:
    """Reads what was recorded, and never changes it. Tensors come on the CPU.

    Every checkpoint is recorded on every task, learned yet or not.
    """

    manifest: Manifest
    shards: Shards
    """Also the cache: `shards.cached(key_of(inputs, code_key(__name__)), compute)`."""
    device: torch.device = field(default_factory=default_device, kw_only=True)
    """Where the later stages compute."""

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Read a run's folder without its study."""
        return cls(Manifest.read(Path(folder)), Shards(Path(folder) / SHARDS))

    @property
    def layout(self) -> Layout:
        """Each task's classes, and the outputs that stand for them."""
        return self.manifest.layout

    @property
    def seed(self) -> int:
        """The study's seed."""
        return self.manifest.seed

    @property
    def key(self) -> str:
        """Changes with anything in the store or the study's settings, but for `analyses`."""
        return self.manifest.key

    @cached_property
    def _rows(self) -> dict[tuple[int, Split], Rows]:
        return {}

    def stored(
        self, task: int, split: Split, what: str = ROWS, checkpoint: int | None = None
    ) -> list[str]:
        """The keys of one entry's shards: name them in a cache key to depend on just that entry."""
        if not what.startswith("#") and what not in self.manifest.sites:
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
            for part in self.shard(key, [name]).tensors.values():
                start, end = end, end + len(part)
                part = part if rows is None else part[rows[(start <= rows) & (rows < end)] - start]
                yield part.float() if part.dtype == torch.float16 else part

    def shard(self, key: str, names: Sequence[str] | None = None) -> Shard:
        """A shard that the store should hold, or some of its tensors."""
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
            groups = list(self.parts(keys, "groups"))
            self._rows[task, split] = Rows(
                ids, labels, self.layout.targets(labels), torch.cat(groups) if groups else None
            )
        return self._rows[task, split]

    def thumbnails(self, task: int) -> UInt8[Tensor, "image colour y x"] | None:
        """Small copies of a task's test images; None if the inputs are not images."""
        parts = list(self.parts(self.stored(task, "test"), "thumbnails"))
        return torch.cat(parts) if parts else None

    def texts(self, task: int) -> list[str]:
        """The beginning of each of a task's test texts; none if the examples are not texts."""
        shards = (self.shard(key, []) for key in self.stored(task, "test"))
        return [text for shard in shards for text in shard.meta.get("texts", ())]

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
        if self.layout.vocabulary:
            raise InputError(
                "A language model's logits are not stored. Apply `head` to its features."
            )
        return torch.cat(list(self.parts(self.stored(task, split, LOGITS, checkpoint), "values")))

    def replayed(self, checkpoint: int, task: int) -> Bool[Tensor, " image"]:
        """Which of an older task's training rows were replayed while `checkpoint` was trained."""
        replay = self.manifest.replay
        ids = replay[checkpoint] if replay and task < checkpoint else []
        return torch.isin(self.rows(task, "train").ids, torch.tensor(ids, dtype=torch.long))

    def width(self, checkpoint: int, site: str = FEATURES) -> int:
        """A checkpoint's own width at a site, which in a widening backbone is not the site's."""
        widest = self.manifest.sites[site].width
        return self.manifest.checkpoints[checkpoint].widths.get(site, widest)

    def head(self, checkpoint: int, unused: bool = False) -> Head | None:
        """The head that a checkpoint predicts with, or the `unused` one that a classifier replaces.
        None if it is neither affine nor cosine."""
        info = self.manifest.checkpoints[checkpoint]
        if (key := info.unused_head if unused else info.head) is None:
            return None
        shard = self.shard(key)
        return Head(shard.tensors["weight"], shard.tensors["bias"], shard.meta["cosine"])
