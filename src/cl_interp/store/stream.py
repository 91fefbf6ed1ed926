"""Stored activations as `crosscoders.train` takes them, however large the store."""

from collections.abc import Sequence
from typing import Any

import torch

from cl_interp.models.axes import resized
from cl_interp.models.sites import FEATURES
from cl_interp.store.store import Store
from cl_interp.study.layout import Split


class Stream(Sequence):
    """Batches, (row, checkpoint, width), of a site's stored positions over all tasks. Each is read
    from disk when it is asked for. Narrower checkpoints are padded with zeros."""

    def __init__(
        self,
        context: Store,
        checkpoints: Sequence[int],
        site: str = FEATURES,
        split: Split = "train",
    ) -> None:
        self._context = context
        self._shards: list[tuple[str, ...]] = []
        for task in context.layout.tasks:
            keys = (context.stored(task, split, site, s) for s in checkpoints)
            self._shards += zip(*keys, strict=True)
        self._width = max(context.width(checkpoint, site) for checkpoint in checkpoints)

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, index: Any) -> Any:
        parts = self._context.parts(self._shards[index], "values")
        return torch.stack([resized(h, self._width) for h in parts], 2).flatten(0, 1)
