"""Two readers as a study that the pipeline can run, with all that is true of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor, nn
from torch.utils.data import TensorDataset

import cl_interp
from toy_models.reader import Reader
from toy_models.tasks import Task, sample

TRAIN, TEST = 4000, 2000


@dataclass(frozen=True)
class Toy:
    """A study of two tasks. Its inputs are the true features' values."""

    study: cl_interp.Study
    readers: Sequence[Reader]
    """The two checkpoints, which are linear. Probe 0 reads the first task."""
    fates: Sequence[str]
    """Each true feature's fate."""

    @cached_property
    def directions(self) -> Float[Tensor, "feature 2 width"]:
        """Each true feature's direction before and after, for an input of 1."""
        return torch.stack([reader.directions for reader in self.readers], 1)

    @cached_property
    def causes(self) -> dict[str, float]:
        """The three parts of the first task's account, from the true directions and the exact
        covariance of the training inputs."""
        task, (before, after) = self.study.tasks[0], self.readers
        features, labels = task.test.tensors
        mean, covariance = task.train.tensors[0].mean(0), task.train.tensors[0].T.cov().double()
        later = after.directions.double()
        seen = covariance @ later
        # The best linear guess of the features from the later checkpoint's activations.
        guess = (later @ torch.linalg.pinv(later.T @ seen, hermitian=True) @ seen.T).float()

        def accuracy(reader: Reader, inputs: Tensor) -> float:
            logits = reader.encode(inputs) @ reader.probe(0).T
            return float((logits.argmax(1) == labels).double().mean())

        recovered = accuracy(before, mean + (features - mean) @ guess)
        return {
            "competition": 0.0,
            "misalignment": recovered - accuracy(after, features),
            "degradation": accuracy(before, features) - recovered,
        }


def as_study(
    readers: Sequence[Reader], tasks: Sequence[Task], generator: Generator
) -> cl_interp.Study:
    """A study with default settings: task-incremental with a probe a task, or else domain."""
    probes, classes, _ = readers[0].probes.shape

    def data(index: int, task: Task) -> cl_interp.Task:
        first = index % probes * classes
        splits = (examples(task, count, generator) for count in (TRAIN, TEST))
        train, test = (TensorDataset(features, first + labels) for features, labels in splits)
        return cl_interp.Task(train, test, range(first, first + classes))

    return cl_interp.Study(
        scenario="task" if probes > 1 else "domain",
        tasks=[data(index, task) for index, task in enumerate(tasks)],
        checkpoints=[as_module(reader) for reader in readers],
    )


def examples(
    task: Task, count: int, generator: Generator
) -> tuple[Float[Tensor, "example feature"], Int[Tensor, " example"]]:
    """Features and their class, the largest target. Draws in which nothing fires have no class."""
    features = sample(task.density, 2 * count, generator)
    features = features[features.any(1)][:count]
    return features, (features @ task.weights).argmax(1)


def as_module(reader: Reader) -> nn.Module:
    """A linear reader as a classifier: its layers multiplied out, then a head of all its probes."""

    def linear(weight: Tensor) -> nn.Module:
        layer = nn.utils.skip_init(nn.Linear, weight.shape[1], weight.shape[0], bias=False)
        layer.weight = nn.Parameter(weight.contiguous())
        return layer

    return nn.Sequential(linear(reader.directions.T), linear(reader.probes.flatten(0, 1)))
