"""One split of one task, as the pipeline reads it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from cl_interp.data.randomness import random_state_kept, seed_all
from cl_interp.errors import InputError
from cl_interp.keys import key_of

FIELD_NAMES = {
    "image": ("pixel_values", "image", "img", "images", "input", "inputs", "x", "data"),
    "text": ("text", "sentence", "content", "document"),
    "label": ("label", "labels", "fine_label", "target", "targets", "class", "y"),
}
"""The usual names of a row's input and label, the likeliest first."""

IMAGE, TEXT, TOKEN = "image", "text", "token"
"""What one example is. Vectors count as images."""


class Batch(NamedTuple):
    """Inputs as the model takes them, (rows, ...), and their labels, (rows,)."""

    inputs: Tensor
    labels: Tensor


class Examples(ABC):
    """Labelled images, vectors, texts or tokens in a fixed order, read a chunk at a time."""

    ids: Int[Tensor, " row"]
    """Each example's row in the split that it came from."""
    uncapped: int = 0
    """How many examples there were before a cap, if one was applied."""
    kind: str = IMAGE
    groups: Int[Tensor, " row"] | None = None
    """Ascending numbers, shared by examples that are not independent, as a window's tokens are."""

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def read(self, rows: Sequence[int]) -> Batch:
        """Decode and preprocess the examples at these positions, the same way each time."""

    def key(self, rows: Sequence[int]) -> str | None:
        """A key of all that `read(rows)` depends on, or None if only reading can tell."""
        return None

    @cached_property
    def content_key(self) -> str | None:
        """The `key` of all rows, with their ids."""
        starts = range(0, len(self), 2048)
        keys = [self.key(range(len(self))[start : start + 2048]) for start in starts]
        return None if None in keys else key_of(keys, self.ids)

    def alternatives(self) -> dict[str, "Examples"]:
        """The same examples as they may have been prepared, if that was left to a default."""
        return {}

    def colours(self, inputs: Tensor) -> Tensor:
        """Images with their normalisation undone, from 0 to 1, for the report's thumbnails."""
        low, high = inputs.amin((1, 2, 3), keepdim=True), inputs.amax((1, 2, 3), keepdim=True)
        return (inputs - low) / (high - low).clamp_min(1e-12)

    def from_colours(self, images: Tensor) -> Tensor:
        """Inputs from images that run from 0 to 1 and have the right size."""
        raise InputError("A saved buffer needs a study file, which says how to normalise it.")

    def texts(self, rows: Sequence[int]) -> list[str] | None:
        """The examples at these positions as the report shows them, if they are texts."""
        return None

    def pictures(self, rows: Sequence[int], inputs: Tensor) -> Tensor | None:
        """The `colours` of the examples at these positions, or None if they are not images."""
        is_image = inputs.ndim == 4 and inputs.shape[1] in (1, 3)
        return self.colours(inputs.float()) if is_image else None


class TorchExamples(Examples):
    """Any torch `Dataset` whose items begin with an input and a label."""

    def __init__(self, dataset: Dataset | Sequence, ids: Int[Tensor, " row"]) -> None:
        self.dataset, self.ids = dataset, ids

    def read(self, rows: Sequence[int]) -> Batch:
        if type(self.dataset) is TensorDataset:
            inputs, labels = self.dataset[torch.as_tensor(rows)][:2]
        else:
            with random_state_kept():
                pairs = [self._item(row) for row in rows]
            if len(shapes := {tuple(x.shape) for x, _ in pairs}) > 1:
                raise InputError(f"A data set has inputs of shapes {shapes}. Resize them to one.")
            inputs, labels = (torch.stack(column) for column in zip(*pairs, strict=True))
        if labels.numel() != len(inputs) or (labels != labels.long()).any():
            raise InputError("Each label must be one whole number, not a vector or a fraction.")
        return Batch(inputs.cpu(), labels.reshape(-1).long().cpu())

    def _item(self, row: int) -> tuple[Tensor, Tensor]:
        # A random augmentation must give row n the same image whenever it is read.
        seed_all(row)
        item: Any = self.dataset[row]
        try:
            fields = item._asdict() if hasattr(item, "_asdict") else item
            x, label = _by_name(fields) if isinstance(fields, Mapping) else list(item)[:2]
            return torch.as_tensor(x), torch.as_tensor(label)
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Item {row} of a {type(self.dataset).__name__} is not an input tensor and a label "
                f"({error}). Give the data set the transform that the model was tested with."
            ) from error


def _by_name(row: Mapping[str, Any]) -> tuple[Any, Any]:
    """The input and the label among named fields. Of two fields, the single number is the label."""
    fields = {str(name).lower(): value for name, value in row.items()}
    x, label = (
        next((n for n in FIELD_NAMES[key] if n in fields), None) for key in ("image", "label")
    )
    if x and label:
        return fields[x], fields[label]
    if len(fields) != 2:
        raise InputError(
            f"A data set's rows have the fields {list(row)}. Name the input 'image' and the label "
            "'label', or return the two as a pair."
        )
    first, second = sorted(fields.values(), key=lambda value: -torch.as_tensor(value).ndim)
    return first, second
