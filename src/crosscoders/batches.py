"""Shuffled batches without end, from a tensor or from a stream that is larger than memory.

In an epoch every training row comes exactly once, and a held-out row never does.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor

from crosscoders.activations import checked
from crosscoders.errors import DataError

SAMPLE_ROWS = 4096
"""The most rows that are held out, and that the scale and the first weights are taken from."""


class InMemoryRows:
    """Training rows that are all at hand, in memory or memory-mapped."""

    def __init__(self, x: Tensor, held_out: float, seed: int) -> None:
        if len(x) < 2:
            raise DataError(f"Training needs at least 2 rows of activations, but got {len(x)}.")
        self.x, self.random = x, torch.Generator().manual_seed(seed)
        order = torch.randperm(len(x), generator=self.random)
        held = min(int(held_out * len(x)), SAMPLE_ROWS)
        self.held, self.training = order[:held], order[held:]

    def sample(self) -> Tensor:
        """Some training rows."""
        return self.x[self.training[:SAMPLE_ROWS]]

    def held_out(self) -> Tensor:
        """The rows that are never trained on."""
        return self.x[self.held]

    def batches(self, size: int, skip: int, device: torch.device) -> Iterator[Tensor]:
        """Batches on `device`, from number `skip` on. The rows stay there if they fit."""
        x = self.x
        if device.type == "cuda" and x.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
            x = x.to(device)
        epochs = (self._shuffled(self.training).to(x.device, non_blocking=True) for _ in count())
        indices = islice(_regrouped(epochs, size), skip, None)
        gathered = (x.index_select(0, index) for index in indices)
        return gathered if x.device == device else _prefetched(gathered, device)

    def _shuffled(self, x: Tensor) -> Tensor:
        return x[torch.randperm(len(x), generator=self.random)]


class StreamedRows(InMemoryRows):
    """Rows that pass through a shuffle buffer, whose first fill gives the held-out rows."""

    def __init__(
        self,
        source: Iterable[Any],
        head: dict[int, Tensor],
        rest: Iterator[tuple[int, Tensor]],
        held_out: float,
        seed: int,
    ) -> None:
        lengths = {number: len(head[number]) for number in sorted(head)}
        super().__init__(_joined(head), held_out, seed)
        self.source, self.rest = source, rest
        kept = torch.ones(len(self.x), dtype=torch.bool).index_fill_(0, self.held, False)
        self.kept = dict(zip(lengths, kept.split([*lengths.values()]), strict=True))

    def batches(self, size: int, skip: int, device: torch.device) -> Iterator[Tensor]:
        """Batches on `device`, from number `skip` on. Skipped batches are read and dropped."""
        return _prefetched(islice(_regrouped(self._epochs(size), size), skip, None), device)

    def _epochs(self, size: int) -> Iterator[Tensor]:
        """Each arriving row takes the slot of a random one, which leaves; an epoch ends empty."""
        slots, filled, arriving = self.training, len(self.training), self.rest
        while True:
            order = slots[:0]
            for rows in self._training_rows(arriving, size):
                free = slots[filled : filled + len(rows)]
                self.x[free], rows = rows[: len(free)], rows[len(free) :]
                filled += len(free)
                if len(order) < len(rows):
                    order = self._shuffled(slots)
                leaving, order = order[: len(rows)], order[len(rows) :]
                yield self.x[leaving]
                self.x[leaving] = rows
            if not filled:
                break
            yield from (self.x[index] for index in self._shuffled(slots[:filled]).split(size))
            filled, arriving = 0, _one_pass(self.source, self.random, self.x.shape[1:])
        warnings.warn(
            f"The iterator of activations is used up, so training goes on with {len(slots)} of its "
            "rows. To use them all, pass something that can be read again, such as a list.",
            stacklevel=1,
        )
        while True:
            yield from (self.x[index] for index in self._shuffled(slots).split(size))

    def _training_rows(self, arriving: Iterator[tuple[int, Tensor]], size: int) -> Iterator[Tensor]:
        for number, batch in arriving:
            if number in self.kept and len(self.kept[number]) == len(batch):
                batch = batch[self.kept[number]]
            yield from batch.to(self.x).split(min(size, len(self.training)))


def open_rows(activations: Any, held_out: float, seed: int, buffer_bytes: int) -> InMemoryRows:
    """Check `activations`, reading no more of an iterable than fills the buffer."""
    if isinstance(activations, Tensor) or not isinstance(activations, Iterable):
        return InMemoryRows(checked(activations), held_out, seed)
    head: dict[int, Tensor] = {}
    size = 0
    batches = _one_pass(activations, torch.Generator().manual_seed(seed), None)
    for number, batch in batches:
        if size >= buffer_bytes:
            return StreamedRows(
                activations, head, chain([(number, batch)], batches), held_out, seed
            )
        head[number] = batch.to("cpu", copy=True)  # A loader may reuse its tensor.
        size += batch.nbytes
    if not head:
        raise DataError("There are no activations: the iterable is empty or used up.")
    return InMemoryRows(_joined(head), held_out, seed)


def _one_pass(
    source: Iterable[Any], random: torch.Generator, shape: tuple[int, ...] | None
) -> Iterator[tuple[int, Tensor]]:
    """Checked batches with their numbers: in a random order, if the source can be indexed."""
    numbered: Iterable[tuple[int, Any]] = enumerate(source)
    if isinstance(source, Sequence):
        numbered = ((i, source[i]) for i in torch.randperm(len(source), generator=random).tolist())
    for number, batch in numbered:
        batch = checked(batch, shape)
        shape = batch.shape[1:]
        yield number, batch


def _joined(batches: dict[int, Tensor]) -> Tensor:
    """The batches in order, as one tensor. Each is let go once copied, to halve the peak memory."""
    numbers = sorted(batches)
    lengths, first = [len(batches[number]) for number in numbers], batches[numbers[0]]
    joined = first.new_empty(sum(lengths), *first.shape[1:])
    places = dict(zip(numbers, joined.split(lengths), strict=True))
    while batches:
        number, batch = batches.popitem()
        places[number].copy_(batch)
    return joined


def _regrouped(pieces: Iterator[Tensor], size: int) -> Iterator[Tensor]:
    """The same rows in the same order, `size` at a time."""
    waiting: list[Tensor] = []
    missing = size
    for piece in pieces:
        while len(piece) >= missing:
            yield torch.cat([*waiting, piece[:missing]]) if waiting else piece[:size]
            piece, waiting, missing = piece[missing:], [], size
        if len(piece):
            waiting.append(piece)
            missing -= len(piece)


def _prefetched(batches: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Batches on `device`. For a GPU, a thread reads and pins the next during this one's step."""
    if device.type != "cuda":
        yield from (batch.to(device) for batch in batches)
        return
    pinned = (batch.cpu().pin_memory() for batch in batches)
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(pinned.__next__)
        while True:
            batch, coming = coming.result(), reader.submit(pinned.__next__)
            yield batch.to(device, non_blocking=True)
