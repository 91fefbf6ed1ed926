"""A checkpoint that is only its features and logits, saved where it was trained."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import normalize

from cl_interp.checkpoints.checkpoint import Checkpoint, Loaded
from cl_interp.checkpoints.contents import read_contents
from cl_interp.errors import InputError, suggest
from cl_interp.features.regression import RidgeRegression
from cl_interp.keys import file_key
from cl_interp.models.readouts import Head

SPLITS = ("train", "test")
_EXACT, _ROUNDED = 1e-4, 0.02
"""The error, relative to the logits' spread, that float32 and half precision explain."""


def read_arrays(path: Path) -> dict[str, Tensor]:
    """A file's arrays, checked to have a row for each label."""
    arrays = read_contents(path).tensors
    for split in SPLITS:
        for kind, axes in {"labels": 1, "features": 2, "logits": 2}.items():
            if (array := arrays.get(name := f"{split}_{kind}")) is None:
                raise InputError(f"{path.name} has no array {name!r}. {suggest(name, arrays)}")
            if axes == 1:
                array = arrays[name] = array.squeeze(1) if array.shape[1:] == (1,) else array
            if array.ndim != axes or len(array) != len(arrays[f"{split}_labels"]):
                raise InputError(
                    f"In {path.name}, {name!r} has shape {tuple(array.shape)}. It needs "
                    f"{'a number' if axes == 1 else 'a vector'} for each of the images."
                )
        if (arrays[f"{split}_labels"] != arrays[f"{split}_labels"].long()).any():
            raise InputError(f"In {path.name}, '{split}_labels' must be whole numbers.")
        if not arrays[f"{split}_features"].isfinite().all():
            raise InputError(f"In {path.name}, '{split}_features' has NaN or infinite values.")
    return arrays


class Lookup(nn.Module):
    """Takes the numbers of rows, the test rows after the training rows, and gives their logits."""

    def __init__(self, features: Float[Tensor, "row width"], head: Head) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding.from_pretrained(features), _HeadModule(head)

    def forward(self, rows: Int[Tensor, "row 1"]) -> Float[Tensor, "image output"]:
        """The logits."""
        return self.head(self.table(rows[:, 0]))


class _HeadModule(nn.Module):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(head.weight), nn.Parameter(head.bias)
        self.cosine = head.cosine

    def forward(self, features: Tensor) -> Tensor:
        return Head(self.weight, self.bias, self.cosine)(features)


@dataclass(frozen=True, eq=False)
class ArrayCheckpoint(Checkpoint):
    """A checkpoint whose `source` is a file of arrays."""

    def recipe(self) -> str:
        """A key of the file."""
        return file_key(self.source)

    def load(self, score: Callable[[nn.Module], float]) -> Loaded:
        """A model that looks the features up, under the head that gives the saved logits."""
        arrays = read_arrays(self.source)
        features, logits = (
            torch.cat([arrays[f"{split}_{kind}"].float() for split in SPLITS])
            for kind in ("features", "logits")
        )
        head, error = _head(features, logits, arrays)
        note = f"Its head gives the saved logits to {error:.1%}, as half precision would."
        return Loaded(Lookup(features, head), (note,) if error > _EXACT else ())


def _head(features: Tensor, logits: Tensor, arrays: dict[str, Tensor]) -> tuple[Head, float]:
    """The affine or cosine head that gives the logits, with its error on rows that it was not
    fitted to. Outputs that are masked stay so."""
    live = logits.isfinite().all(0) & (logits > -1e4).any(0)
    checked = torch.arange(len(logits)) % 10 == 0
    wanted = logits.where(live, 0)
    best, least = None, float("inf")
    for head in _candidates(features[~checked], wanted[~checked], arrays):
        residuals = (head(features[checked]) - wanted[checked])[:, live]
        error = float(residuals.norm() / (wanted - wanted.mean(0))[checked].norm().clamp_min(1e-30))
        best, least = (head, error) if error < least else (best, least)
        if least <= _EXACT:
            break
    if best is None or least > _ROUNDED:
        raise InputError(
            f"The logits are no linear or cosine function of the features (the error is "
            f"{least:.0%}). Save the input of the last layer as the features. With fewer images "
            "than features, also save that layer's `weight`."
        )
    return Head(best.weight.contiguous(), best.bias.where(live, -torch.inf), best.cosine), least


def _candidates(features: Tensor, logits: Tensor, arrays: dict[str, Tensor]) -> Iterator[Head]:
    weight = arrays.get("weight")
    if (
        weight is not None
        and weight.shape[1:] == features.shape[1:]
        and len(weight) >= logits.shape[1]
    ):
        rows = weight[: logits.shape[1]].float()
        for cosine, own in ((False, rows), (True, rows), (True, normalize(rows))):
            yield _calibrated(Head(own, torch.zeros(len(own)), cosine), features, logits)
    for cosine in (False, True):
        fitted = RidgeRegression(normalize(features) if cosine else features).least_squares(logits)
        yield Head(fitted.weight.T, fitted.bias, cosine)


def _calibrated(head: Head, features: Tensor, logits: Tensor) -> Head:
    """With the scale and bias of each output that fit best, which takes in any bias correction."""
    ours, theirs = head(features).double(), logits.double()
    centred = ours - ours.mean(0)
    scale = (centred * theirs).sum(0) / centred.square().sum(0).clamp_min(1e-300)
    bias = (theirs - scale * ours).mean(0)
    return Head(head.weight * scale[:, None].float(), bias.float(), head.cosine)
