"""Stored activations as `crosscoders.train` takes them, however large the store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.models.sites import FEATURES
from cl_interp.store.context import Context
from cl_interp.study.layout import Split


@dataclass(frozen=True)
class Stream:
    """Batches of a site's stored positions over all tasks, aligned across the checkpoints. Shards
    come in a seeded order that mixes the tasks, and it can be iterated again and again."""

    context: Context
    checkpoints: Sequence[int]
    site: str = FEATURES
    split: Split = "train"

    def __iter__(self) -> Iterator[Float[Tensor, "row checkpoint width"]]:
        context = self.context
        shards: list[tuple[str, ...]] = []
        for task in context.layout.tasks:
            keys = (context.stored(task, self.split, self.site, s) for s in self.checkpoints)
            shards += zip(*keys, strict=True)
        random = torch.Generator().manual_seed(context.seed)
        for index in torch.randperm(len(shards), generator=random).tolist():
            yield torch.stack(list(context.parts(shards[index], "values")), 2).flatten(0, 1)
