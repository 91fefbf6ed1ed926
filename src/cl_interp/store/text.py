"""A task's whole test text, and a language model's recorded scores on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.store.manifest import LOSSES, TOKENS, VOCABULARY
from cl_interp.store.store import Store


@dataclass(frozen=True)
class ScoredText:
    """Its windows stand end to end, and a token's place is counted through them all."""

    store: Store
    task: int

    def _read(
        self, name: str, checkpoint: int | None = None, places: Tensor | None = None
    ) -> Tensor:
        keys = self.store.stored(
            self.task, "test", TOKENS if checkpoint is None else LOSSES, checkpoint
        )
        if places is None:
            return torch.cat(list(self.store.parts(keys, name)))
        ascending, where = places.unique(return_inverse=True)
        return torch.cat(list(self.store.parts(keys, name, ascending)))[where]

    @cached_property
    def counts(self) -> Int[Tensor, " window"]:
        """How many of each window's tokens are scored."""
        return self._read("counts")

    @cached_property
    def bounds(self) -> Int[Tensor, " bound"]:
        """The place at which each window starts, and that at which the last ends."""
        return torch.nn.functional.pad(self._read("lengths").cumsum(0), (1, 0))

    @cached_property
    def documents(self) -> Int[Tensor, " window"]:
        """The row of the data that each window is from."""
        return self._read("documents")

    def sums(self, checkpoint: int) -> Float[Tensor, " window"]:
        """Each window's log-likelihood."""
        return self._read("sums", checkpoint)

    def mean(self, checkpoint: int) -> float:
        """The log-likelihood of a token, averaged over all that are scored."""
        return float(self.sums(checkpoint).sum() / self.counts.sum())

    def accuracy(self, checkpoint: int) -> float:
        """The share of those tokens that the checkpoint finds likeliest."""
        return int(self._read("right", checkpoint).sum()) / int(self.counts.sum())

    def tokens(self, places: Int[Tensor, "*place"]) -> Int[Tensor, "*place"]:
        """The tokens at these places."""
        return self._read("tokens", None, places).long()

    def scores(self, checkpoint: int, places: Int[Tensor, "*place"]) -> Float[Tensor, "*place"]:
        """Their log-likelihoods; NaN for a token that is not scored."""
        return self._read("log_likelihood", checkpoint, places)

    def chunks(self, *checkpoints: int) -> Iterator[tuple[Tensor, ...]]:
        """All tokens, some windows at a time, with each of these checkpoints' `scores`."""
        store, stored = self.store, partial(self.store.stored, self.task, "test")
        scores = (store.parts(stored(LOSSES, s), "log_likelihood") for s in checkpoints)
        return zip(store.parts(stored(TOKENS), "tokens"), *scores, strict=True)

    def predictions(self, checkpoint: int, places: Int[Tensor, "*place"]) -> Int[Tensor, "*place"]:
        """The tokens that a checkpoint expects there."""
        return self._read("prediction", checkpoint, places).long()


def vocabulary(store: Store) -> list[str]:
    """The text of each of the model's outputs. Those that no token has are numbered."""
    (key,) = store.stored(0, "test", VOCABULARY)
    known = store.shard(key).meta["tokens"]
    outputs = max(info.outputs or 0 for info in store.manifest.checkpoints.values())
    return [*known, *(f"<{output}>" for output in range(len(known), outputs))]
