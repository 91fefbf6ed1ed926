"""Examples that are rows of a `datasets` table, which stays on disk."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import PIL
import torch
from jaxtyping import Int
from torch import Tensor

from cl_interp.data.examples import Batch, Examples
from cl_interp.data.images import UNREADABLE, decode, encoded
from cl_interp.data.preprocessing import Preprocessing
from cl_interp.errors import InputError
from cl_interp.keys import key_of

_BLOCK = 32


class TableExamples(Examples):
    """The rows `ids` of a `datasets.Dataset` whose one column holds images or arrays."""

    def __init__(
        self,
        dataset: Any,
        ids: Int[Tensor, " row"],
        labels: Int[Tensor, " row"],
        preprocessing: Preprocessing,
        name: str,
        uncapped: int,
    ) -> None:
        self.table, self.ids, self.labels = dataset.data, ids, labels
        self.preprocessing, self.name, self.uncapped = preprocessing, name, uncapped

    def read(self, rows: Sequence[int]) -> Batch:
        """Decode and preprocess the examples at these positions."""
        steps, ids = self.preprocessing, self.ids[list(rows)].tolist()
        batch = self._arrays(ids) if steps.channels is None else self._images(ids, steps.channels)
        return Batch(steps.finish(batch, ids), self.labels[list(rows)])

    def key(self, rows: Sequence[int]) -> str | None:
        """A key of the files' bytes, the labels and the preprocessing; None with a transform."""
        steps, ids = self.preprocessing, self.ids[list(rows)].tolist()
        if steps.transform is not None:
            return None
        if steps.channels is None:
            content: Any = self._arrays(ids)
        else:
            content = self._each(ids, lambda cell: key_of(encoded(cell)))
        settings = replace(steps, guessed=frozenset())  # which changes no image
        return key_of(content, self.labels[list(rows)], settings, PIL.__version__)

    def alternatives(self) -> dict[str, Examples]:
        """The same examples as they may have been prepared, if that was left to a default."""
        found: dict[str, Any] = {}
        for name, steps in self.preprocessing.alternatives().items():
            found[name] = copy.copy(self)
            found[name].preprocessing = steps
        return found

    def colours(self, inputs: Tensor) -> Tensor:
        """Images with their normalisation undone, from 0 to 1."""
        if self.preprocessing.channels is None:
            return super().colours(inputs)
        return self.preprocessing.colours(inputs)

    def from_colours(self, images: Tensor) -> Tensor:
        """Inputs from images that run from 0 to 1 and have the right size."""
        return self.preprocessing.normalised(images.float().clone())

    def _images(self, ids: list[int], channels: int) -> Tensor:
        def pixels(cell: Any) -> np.ndarray:
            return self.preprocessing.prepare(
                decode(encoded(cell), channels, self.preprocessing.exif)
            )

        size = self._each(ids[:1], pixels)[0].shape[1:]
        planes = 3 if self.preprocessing.published else channels
        batch = torch.empty(len(ids), planes, *size, dtype=torch.float32)

        def fill(start: int) -> None:
            images = self._each(ids[start : start + _BLOCK], pixels)
            self._require_one_shape([size, *(x.shape[1:] for x in images)], "Set `size` in [data].")
            for slot, image in zip(batch.numpy()[start:], images, strict=False):
                slot[:] = image

        # Decoding and resizing release the GIL; on tiny images, handing it over costs more.
        is_tiny = max(len(self._each(ids[:1], encoded)[0]), batch[0].numel()) < 2**14
        with ThreadPoolExecutor(1 if is_tiny else torch.get_num_threads()) as pool:
            list(pool.map(fill, range(0, len(ids), _BLOCK)))
        return batch

    def _arrays(self, ids: list[int]) -> Tensor:
        arrays = self._each(ids, lambda cell: np.array(cell, np.float32))
        self._require_one_shape([array.shape for array in arrays], "Pad them to one length.")
        return torch.from_numpy(np.stack(arrays))

    def _each(self, ids: list[int], convert: Callable[[Any], Any]) -> list[Any]:
        results = []
        for row, cell in zip(ids, self._cells(ids), strict=True):
            try:
                results.append(convert(cell))
            except (*UNREADABLE, TypeError) as error:
                path = cell.get("path") if isinstance(cell, dict) else None
                raise InputError(
                    f"Row {row} of {self.name}{f' ({path})' if path else ''} cannot be read: "
                    f"{error}. Save it anew, or remove it."
                ) from error
        return results

    def _cells(self, ids: list[int]) -> Iterator[Any]:
        """A block at a time, since a cell may be a file of megabytes."""
        for start in range(0, len(ids), _BLOCK):
            yield from self.table.fast_gather(ids[start : start + _BLOCK]).column(0).to_pylist()

    def _require_one_shape(self, shapes: list[tuple[int, ...]], remedy: str) -> None:
        if len(found := sorted(set(shapes))) > 1:
            raise InputError(f"{self.name} has sizes {found[0]} and {found[-1]}. {remedy}")
