"""What happens to an example between its file and the model."""

import inspect
from abc import ABC, abstractmethod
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
from cl_interp.plugins import error_context

_USUAL_MOMENTS = ((0.0, 1.0), (0.5, 0.5), (0.47, 0.24), (0.13, 0.31))
"""No normalisation, the range ±1, roughly that of CIFAR and ImageNet, and that of MNIST."""


@dataclass(frozen=True)
class Transform:
    """The user's function of one example, which is also given `task` if it has that parameter."""

    name: str
    function: Any
    task: int = 0

    @property
    def takes_task(self) -> bool:
        """Whether the function has that parameter."""
        return callable(self.function) and "task" in inspect.signature(self.function).parameters

    def __call__(self, inputs: Tensor, ids: Sequence[int]) -> Tensor:
        """Transform each example, with the random generators seeded by its id."""
        with error_context(f"The transform {self.name}"), random_state_kept():
            options = {"task": self.task} if self.takes_task else {}
            results = []
            for row, x in zip(ids, inputs, strict=True):
                seed_all(row)
                results.append(torch.as_tensor(self.function(x, **options)))
            return torch.stack(results).float()


class Published(ABC):
    """A library's own preprocessing for a model."""

    origin: str
    geometry: str
    """Its settings for resizing and cropping, in its own words."""
    size: tuple[int, ...]
    """The height and width of its output."""
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """The normalisation of pixels from 0 to 1 that it amounts to."""

    @abstractmethod
    def __call__(self, image: Image.Image, resize: bool, interpolation: str) -> Tensor:
        """The model's input, from an RGB image. Without `resize`, it keeps its size."""


@dataclass(frozen=True)
class Preprocessing:
    """The steps, in the order of the fields."""

    channels: int | None = 3
    """1 for greyscale, 3 for RGB, or None for arrays of numbers."""
    exif: bool = True
    """Whether to turn an image as its EXIF orientation says."""
    resize: int | tuple[int, int] | None = None
    """The new length of the shorter side, or the new height and width."""
    interpolation: str = "bilinear"
    crop: tuple[int, int] | None = None
    published: Published | None = None
    """If there is one, it makes the tensors, and `mean` and `std` are its own."""
    published_geometry: bool = False
    """Whether it also resizes and crops them."""
    transform: Transform | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    guessed: frozenset[str] = frozenset()
    """Which of "size" and "mean" the study left to a default."""

    def alternatives(self) -> dict[str, "Preprocessing"]:
        """The commonest other choices for what was guessed, each under a description."""
        found = {}
        if "size" in self.guessed and (self.resize is not None or self.published_geometry):
            found["at their own size"] = replace(
                self, resize=None, crop=None, published_geometry=False
            )
        for mean, std in _USUAL_MOMENTS if "mean" in self.guessed else ():
            if abs(std / fmean(self.std) - 1) > 0.2:
                found[f"normalised with mean {mean} and std {std}"] = replace(
                    self, mean=(mean,), std=(std,)
                )
        return found

    @property
    def depends_on_task(self) -> bool:
        """Whether the steps can differ from task to task."""
        return self.transform is not None and self.transform.takes_task

    def for_task(self, task: int) -> "Preprocessing":
        """The same steps, with the transform told its task."""
        return replace(self, transform=self.transform and replace(self.transform, task=task))

    def prepare(self, image: Image.Image) -> np.ndarray:
        """An image as (channel, height, width). Values are from 0 to 255, or as the library
        normalises them."""
        image = self._resized(image)
        if self.published is None:
            return _pixels(image)
        rgb = image.convert("RGB")
        return self.published(rgb, self.published_geometry, self.interpolation).numpy()

    def _resized(self, image: Image.Image) -> Image.Image:
        """The study file's own `resize` and `size`."""
        if self.resize is None:
            return image
        from torchvision.transforms.functional import InterpolationMode, center_crop, resize

        mode = InterpolationMode(self.interpolation)
        image = resize(image, np.atleast_1d(self.resize).tolist(), mode)
        return image if self.crop is None else center_crop(image, list(self.crop))

    def finish(self, batch: Tensor, ids: Sequence[int]) -> Tensor:
        """Scale, transform and normalise a batch of what `prepare` gave, or of arrays, in place."""
        if published := self.published:
            as_published = (self.channels, self.mean, self.std) == (
                3,
                published.mean,
                published.std,
            )
            if as_published and self.transform is None:
                return batch
            batch = replace(self, mean=published.mean, std=published.std).colours(batch)
            batch = batch[:, : self.channels].clone()
        elif self.channels is not None:
            batch = batch.div_(255)
        if self.transform is not None:
            batch = self.transform(batch, ids)
        return self.normalised(batch)

    def normalised(self, batch: Tensor) -> Tensor:
        """The last step alone, in place."""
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
        if self.published and self.published_geometry:
            steps.append(f"resized ({self.published.geometry}, {self.interpolation})")
        elif isinstance(self.resize, int):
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
        origin = f" (by {self.published.origin})" if self.published else ""
        return f"{subject} were {', '.join(steps)} and {last}{origin}."


_READ_AS = {None: "arrays of numbers", 1: "greyscale", 3: "RGB"}


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        return np.asarray(image).clip(0, 255)[None]
    values = np.frombuffer(image.tobytes(), np.uint8)
    return values.reshape(image.height, image.width, -1).transpose(2, 0, 1)


def _listed(values: tuple[float, ...]) -> str:
    shown = ", ".join(f"{value:.4g}" for value in values[:4])
    return f"[{shown}{', …' if len(values) > 4 else ''}]"
