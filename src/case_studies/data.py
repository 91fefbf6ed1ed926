"""The images of a case study, held in memory and split into tasks."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.utils.data import TensorDataset

from cl_interp import InputError, Task
from cl_interp.data.columns import Columns
from cl_interp.data.images import decode, encoded
from cl_interp.data.source import open_source
from cl_interp.keys import key_of

DIGITS = "digits"
"""scikit-learn's handwritten digits, which need no network."""


@dataclass(frozen=True)
class Data:
    """A data set, and how much of it to take: the first images of each class."""

    source: str
    train: int | None = None
    test: int | None = None
    size: int = 32
    channels: int = 3


@dataclass(frozen=True, eq=False)
class Images:
    """Two splits of normalised images, with labels from 0."""

    train: TensorDataset
    test: TensorDataset
    groups: list[int]
    """Each class's superclass, or 0 for all where the data set has none."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Channels, height and width."""
        return tuple(self.train.tensors[0].shape[1:])

    @cached_property
    def key(self) -> str:
        """Changes with any pixel or label."""
        return key_of(self.train.tensors, self.test.tensors, self.groups)

    def task(self, classes: list[int], train: slice = slice(None)) -> Task:
        """The task of these classes, with this slice of each one's training images."""

        def pick(split: TensorDataset, part: slice) -> TensorDataset:
            rows = [(split.tensors[1] == label).nonzero()[part, 0] for label in classes]
            return TensorDataset(*split[torch.cat(rows)])

        return Task(pick(self.train, train), pick(self.test, slice(None)), classes)

    def split(self, tasks: int, classes: int, train: slice = slice(None)) -> list[Task]:
        """Tasks of `classes` classes each, in the order of their labels. With enough superclasses,
        a task's j-th class is from the j-th superclass, so that the tasks can be domains."""
        if tasks * classes > len(self.groups):
            raise InputError(
                f"This study needs {tasks * classes} classes, and the data has {len(self.groups)}. "
                "Give another source with --data."
            )
        members = [np.flatnonzero(np.equal(self.groups, g)) for g in sorted(set(self.groups))]
        if len(members) >= classes and min(map(len, members)) >= tasks:
            table = np.stack([group[:tasks] for group in members[:classes]], 1)
        else:
            table = np.arange(tasks * classes).reshape(tasks, classes)
        return [self.task(labels, train) for labels in table.tolist()]


@lru_cache(maxsize=1)
def load(data: Data) -> Images:
    """Decode the images, and normalise each channel by the training split."""
    splits, groups = _digits(data) if data.source == DIGITS else _decoded(data)
    pixels = splits[0][0].numpy()  # NumPy's sums do not depend on the number of threads
    mean, std = (
        torch.from_numpy(f(pixels, (0, 2, 3), np.float64, keepdims=True)).float()
        for f in (np.mean, np.std)
    )
    train, test = (TensorDataset((x - mean) / std, y) for x, y in splits)
    return Images(train, test, groups)


def _first(labels: Int[np.ndarray, " row"], count: int | None) -> Int[np.ndarray, " kept"]:
    return np.concatenate([np.flatnonzero(labels == x)[:count] for x in np.unique(labels)])


def _digits(data: Data) -> tuple[list[tuple[Tensor, Tensor]], list[int]]:
    from sklearn.datasets import load_digits

    digits, splits = load_digits(), []
    for part, count in ((slice(1200), data.train), (slice(1200, None), data.test)):
        rows = _first(digits.target[part], count)
        images = torch.tensor(digits.images[part][rows]).float()[:, None]
        images = torch.nn.functional.interpolate(images, data.size, mode="bilinear")
        splits.append(
            (images.repeat(1, data.channels, 1, 1), torch.tensor(digits.target[part][rows]))
        )
    return splits, [0] * 10


def _decoded(data: Data) -> tuple[list[tuple[Tensor, Tensor]], list[int]]:
    source = open_source(data.source, Path.cwd(), None, domains=False)
    columns, train = Columns.find(source, None, None), source.train_split(None)
    test = source.test_split(None, train, columns.label)
    if test is None or not columns.images:
        raise InputError(f"{data.source} needs images, in a training and a labelled test split.")
    table = source.splits[train].data
    known, examples = np.unique(table.column(columns.label).to_numpy(), return_index=True)
    groups = [0] * len(known)
    if "coarse_label" in source.features:
        groups = table.column("coarse_label").to_numpy()[examples].tolist()

    def pixels(cell: object) -> np.ndarray:
        image = decode(encoded(cell), data.channels).resize((data.size, data.size))
        return np.asarray(image.convert("RGB" if data.channels == 3 else "L"))

    splits = []
    for name, count in ((train, data.train), (test, data.test)):
        table = source.splits[name].data
        labels = np.searchsorted(known, table.column(columns.label).to_numpy())
        rows = _first(labels, count)
        cells = table.column(columns.inputs).take(rows).to_pylist()
        images = torch.from_numpy(np.stack([np.atleast_3d(pixels(cell)) for cell in cells]))
        splits.append((images.permute(0, 3, 1, 2).contiguous(), torch.from_numpy(labels[rows])))
    return splits, groups
