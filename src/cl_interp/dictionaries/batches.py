"""The rows that a dictionary is fitted to."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.dictionaries.encoder import Encoder
from cl_interp.store.site import Selection, Site
from cl_interp.study.layout import Split

BATCH_VALUES = 2**24
KEPT_VALUES = 2**28
"""Rows with up to this many values in all stay in memory; more are read again in each pass."""


class Batches(Sequence):
    """Batches, (row, checkpoint, width), of some images' stored positions, less `offsets`."""

    def __init__(
        self,
        site: Site,
        split: Split,
        images: Selection,
        offsets: Float[Tensor, "checkpoint position width"],
    ) -> None:
        self._site, self._split, self._images, self._offsets = site, split, images, offsets
        values = site.stored_count * len(site.checkpoints) * site.info.width
        self._batches = [
            {task: some}
            for task, chosen in images.items()
            for some in chosen.split(max(BATCH_VALUES // values, 1))
        ]
        self._keeps = values * sum(map(len, images.values())) <= KEPT_VALUES
        self._kept: dict[int, Tensor] = {}

    @property
    def tasks(self) -> list[int]:
        """The task of each batch."""
        return [task for batch in self._batches for task in batch]

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        if index in self._kept:
            return self._kept[index]
        images = self._batches[index]
        batch = torch.stack([self._read(s, images) for s in self._site.checkpoints], 1)
        if self._keeps:
            self._kept[index] = batch
        return batch

    def at(self, checkpoint: int) -> Float[Tensor, "row width"]:
        """All rows at one checkpoint."""
        if self._keeps:
            return torch.cat([batch[:, checkpoint] for batch in self])
        return self._read(checkpoint, self._images)

    def encoded(self, encoder: Encoder) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's latents and rows, in blocks whose latents are few enough to hold densely."""
        for batch in self:
            for rows in batch.split(max(BATCH_VALUES // max(encoder.size, 1), 1)):
                yield encoder(dict(enumerate(rows.unbind(1)))), rows

    def latents(self, encoder: Encoder) -> Float[Tensor, "row latent"]:
        """All rows' latents, as a sparse tensor."""
        return torch.cat([latents.to_sparse() for latents, _ in self.encoded(encoder)])

    def _read(self, checkpoint: int, images: Selection) -> Tensor:
        stored = self._site.stored(checkpoint, self._split, images)
        return stored.values.sub_(self._offsets[checkpoint][stored.positions]).flatten(0, 1)


def position_offsets(site: Site, images: Selection) -> Float[Tensor, "checkpoint position width"]:
    """How each position's mean on these training images differs from the mean of them all.

    Taking it away keeps position embeddings from being listed as features.
    """
    shape = len(site.checkpoints), site.info.positions, site.info.width
    offsets = torch.zeros(shape, device=site.store.device)
    for checkpoint in site.checkpoints if site.stored_count > 1 else ():
        stored = site.stored(checkpoint, "train", images)
        values, positions = stored.values.flatten(0, 1), stored.positions.flatten()
        offsets[checkpoint].index_add_(0, positions, values - values.mean(0))
        offsets[checkpoint] /= positions.bincount(minlength=shape[1]).clamp_min(1)[:, None]
    return offsets
