"""What happens to an example between its file and the model."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cl_interp.data.randomness import random_state_kept, seed_all
from cl_interp.errors import InputError
from cl_interp.plugins import blaming

_USUAL_MOMENTS = ((0.0, 1.0), (0.5, 0.5), (0.47, 0.24), (0.13, 0.31))
"""No normalisation, the range ±1, roughly that of CIFAR and ImageNet, and that of MNIST."""


@dataclass(frozen=True)
class Transform:
    """The user's function of one example, which is also given `task` if it has that parameter."""

    name: str
    function: Any
    task: int = 0

    def __call__(self, inputs: Tensor, ids: Sequence[int]) -> Tensor:
        """Transform each example, with the random generators seeded by its id."""
        with blaming(f"The transform {self.name}"), random_state_kept():
            wants_task = "task" in inspect.signature(self.function).parameters
            options = {"task": self.task} if wants_task else {}
            results = []
            for row, x in zip(ids, inputs, strict=True):
                seed_all(row)
                results.append(torch.as_tensor(self.function(x, **options)))
            return torch.stack(results).float()


@dataclass(frozen=True)
class Preprocessing:
    """The steps, in the order of the fields."""

    channels: int | None = 3
    """1 for greyscale, 3 for RGB, or None for arrays of numbers."""
    resize: int | tuple[int, int] | None = None
    """The new length of the shorter side, or the new height and width."""
    interpolation: str = "bilinear"
    crop: tuple[int, int] | None = None
    crop_rounds_down: bool = False
    """Whether an odd margin is halved as in transformers, rather than as in torchvision."""
    transform: Transform | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    origin: str = ""
    """Whose published settings these began as."""
    guessed: frozenset[str] = frozenset()
    """Which of "size" and "mean" the study left to a default."""

    def alternatives(self) -> dict[str, "Preprocessing"]:
        """The commonest other choices for what was guessed, each under a description."""
        found = {}
        if "size" in self.guessed and self.resize is not None:
            found["at their own size"] = replace(self, resize=None, crop=None)
        for mean, std in _USUAL_MOMENTS if "mean" in self.guessed else ():
            if abs(std / fmean(self.std) - 1) > 0.2:
                found[f"normalised with mean {mean} and std {std}"] = replace(
                    self, mean=(mean,), std=(std,)
                )
        return found

    def for_task(self, task: int) -> "Preprocessing":
        """The same steps, with the transform told its task."""
        return replace(self, transform=self.transform and replace(self.transform, task=task))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """An image resized and cropped as torchvision would: (height, width, 1 or 3), 0 to 255."""
        if self.resize is not None:
            if isinstance(self.resize, int):
                width, height = (int(self.resize * side / min(image.size)) for side in image.size)
            else:
                height, width = self.resize
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop is not None:
            height, width = self.crop
            halves = (image.width - width) / 2, (image.height - height) / 2
            left, top = (int(half) if self.crop_rounds_down else round(half) for half in halves)
            image = image.crop((left, top, left + width, top + height))
        if image.mode == "F":
            return np.asarray(image).clip(0, 255)[..., None]
        return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)

    def finish(self, batch: Tensor, ids: Sequence[int]) -> Tensor:
        """Scale, transform and normalise a batch of floats, in place."""
        if self.channels is not None:
            batch = batch.div_(255)
        if self.transform is not None:
            batch = self.transform(batch, ids)
        mean, std = self._moments(batch)
        return batch.sub_(mean).div_(std)

    def colours(self, inputs: Tensor) -> Tensor:
        """Images with their normalisation undone."""
        mean, std = self._moments(inputs)
        return (inputs * std + mean).clamp(0, 1)

    def _moments(self, batch: Tensor) -> list[Tensor]:
        if not {len(self.mean), len(self.std)} <= {1, batch.shape[1]}:
            raise InputError(
                f"`mean` and `std` have {len(self.mean)} and {len(self.std)} values, for inputs "
                f"of shape {tuple(batch.shape[1:])}. Give 1 or {batch.shape[1]} of each."
            )
        shape = (-1, *[1] * (batch.ndim - 2))
        return [batch.new_tensor(values).view(shape) for values in (self.mean, self.std)]

    def describe(self) -> str:
        """One sentence with every step."""
        steps = [f"read as {_READ_AS[self.channels]}"]
        if isinstance(self.resize, int):
            steps.append(f"resized to a shorter side of {self.resize} ({self.interpolation})")
        elif self.resize is not None:
            steps.append(f"resized to {self.resize[0]}×{self.resize[1]} ({self.interpolation})")
        elif self.channels is not None:
            steps.append("not resized")
        if self.crop is not None:
            steps.append(f"centre-cropped to {self.crop[0]}×{self.crop[1]}")
        if self.channels is not None:
            steps.append("scaled to 0–1")
        if self.transform is not None:
            steps.append(f"passed through {self.transform.name}")
        last = "not normalised"
        if {*self.mean} != {0} or {*self.std} != {1}:
            last = f"normalised with mean {_listed(self.mean)} and std {_listed(self.std)}"
        subject = "Inputs" if self.channels is None else "Images"
        origin = f" (defaults from {self.origin})" if self.origin else ""
        return f"{subject} were {', '.join(steps)} and {last}{origin}."


_READ_AS = {None: "arrays of numbers", 1: "greyscale", 3: "RGB"}


def _listed(values: tuple[float, ...]) -> str:
    shown = ", ".join(f"{value:.4g}" for value in values[:4])
    return f"[{shown}{', …' if len(values) > 4 else ''}]"
