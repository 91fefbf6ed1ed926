"""The test images that the report shows, kept with the result so that it needs no store."""

from dataclasses import dataclass

import safetensors.torch
import torch
from jaxtyping import Int, UInt8
from torch import Tensor

from cl_interp.result_files.tables import MainTables
from cl_interp.store.store import Store


@dataclass(frozen=True)
class Thumbnails:
    """Some of one task's test images."""

    rows: Int[Tensor, " image"]
    """Their positions in the test split, ascending."""
    labels: Int[Tensor, " image"]
    pixels: UInt8[Tensor, "image colour y x"]

    def at(self, rows: list[int]) -> "Thumbnails":
        """Those at these positions in the test split, in this order."""
        places = torch.searchsorted(self.rows, torch.tensor(rows, dtype=torch.long))
        return Thumbnails(self.rows[places], self.labels[places], self.pixels[places])


def shown_thumbnails(store: Store, tables: MainTables) -> dict[int, Thumbnails]:
    """By task, the images that the tables name. There are none if the inputs are not images."""
    found = {}
    for task in tables.dictionaries.task.unique().tolist():
        if (pixels := store.thumbnails(task)) is not None:
            top, forgotten = (x[x.task == task] for x in (tables.faces, tables.confusions))
            named = {*top.get("row", ()), *(row for x in forgotten.get("rows", ()) for row in x)}
            rows = torch.tensor(sorted(named), dtype=torch.long)
            found[task] = Thumbnails(rows, store.rows(task, "test").labels[rows], pixels[rows])
    return found


def thumbnails_to_bytes(thumbnails: dict[int, Thumbnails]) -> bytes:
    """A safetensors file, with names such as "0/pixels"."""
    named = {
        f"{task}/{name}": x for task, own in thumbnails.items() for name, x in vars(own).items()
    }
    return safetensors.torch.save({name: x.contiguous() for name, x in named.items()})


def thumbnails_from_bytes(content: bytes) -> dict[int, Thumbnails]:
    """The inverse of `thumbnails_to_bytes`."""
    by_task: dict[int, dict[str, Tensor]] = {}
    for path, tensor in safetensors.torch.load(content).items():
        task, name = path.split("/")
        by_task.setdefault(int(task), {})[name] = tensor
    return {task: Thumbnails(**tensors) for task, tensors in by_task.items()}
