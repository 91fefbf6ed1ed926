"""Examples that are rows of a `datasets` table, which stays on disk."""

from collections.abc import Callable, Sequence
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
        if (channels := steps.channels) is None:
            batch = self._arrays(ids)
        else:
            images = self._each(ids, lambda cell: steps.pixels(decode(encoded(cell), channels)))
            self._require_one_shape([image.shape[:2] for image in images], "Set `size` in [data].")
            stacked = np.empty((len(images), channels, *images[0].shape[:2]), np.float32)
            for slot, image in zip(stacked, images, strict=True):
                slot[:] = image.transpose(2, 0, 1)
            batch = torch.from_numpy(stacked)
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
        settings = {name: value for name, value in vars(steps).items() if name != "origin"}
        return key_of(content, self.labels[list(rows)], settings, PIL.__version__)

    def colours(self, inputs: Tensor) -> Tensor:
        """Images with their normalisation undone, from 0 to 1."""
        if self.preprocessing.channels is None:
            return super().colours(inputs)
        return self.preprocessing.colours(inputs)

    def _arrays(self, ids: list[int]) -> Tensor:
        arrays = self._each(ids, lambda cell: np.array(cell, np.float32))
        self._require_one_shape([array.shape for array in arrays], "Pad them to one length.")
        return torch.from_numpy(np.stack(arrays))

    def _each(self, ids: list[int], convert: Callable[[Any], Any]) -> list[Any]:
        results = []
        for row, cell in zip(ids, self.table.fast_gather(ids).column(0).to_pylist(), strict=True):
            try:
                results.append(convert(cell))
            except (*UNREADABLE, TypeError) as error:
                path = cell.get("path") if isinstance(cell, dict) else None
                raise InputError(
                    f"Row {row} of {self.name}{f' ({path})' if path else ''} cannot be read: "
                    f"{error}. Replace or remove it."
                ) from error
        return results

    def _require_one_shape(self, shapes: list[tuple[int, ...]], remedy: str) -> None:
        if len(found := sorted(set(shapes))) > 1:
            raise InputError(f"{self.name} has sizes {found[0]} and {found[-1]}. {remedy}")
