"""The trained dictionary, in the activations' own units."""

import math
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from crosscoders import files
from crosscoders.activations import checked, is_finite
from crosscoders.config import check_k, check_kind
from crosscoders.errors import ConfigError, DataError, FormatError

WEIGHTS = ("encoder", "bias", "directions", "offset")


@dataclass(frozen=True, eq=False, repr=False)
class Crosscoder:
    """One set of sparse latents, with one direction per latent and checkpoint.

    latents = activation(⟨encoder, x⟩ + bias), and x ≈ latents @ directions + offset.
    """

    encoder: Tensor
    """(latents, checkpoints, width)"""

    bias: Tensor
    """(latents,)"""

    directions: Tensor
    """(latents, checkpoints, width)"""

    offset: Tensor
    """(checkpoints, width)"""

    kind: str = "relu"
    """"relu" keeps positive values, "topk" a row's `k` largest of those, and "batchtopk" those
    above `threshold`."""

    k: int | None = None
    threshold: float = 0.0

    def __post_init__(self) -> None:
        shape = self.directions.shape
        shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}
        if (
            len(shape) != 3
            or 0 in shape
            or [*shapes.values()] != [shape, shape[:1], shape, shape[1:]]
        ):
            raise DataError(
                "`encoder` and `directions` must have shape (latents, checkpoints, width), `bias` "
                f"(latents,) and `offset` (checkpoints, width), none empty; got {shapes}."
            )
        for name, weight in self.weights.items():
            if not is_finite(weight):
                raise DataError(f"`{name}` holds NaN or infinity.")
        check_kind(self.kind)
        if self.kind == "topk" or self.k is not None:
            check_k(self.k, shape[0])
        if not 0 <= self.threshold < math.inf or (self.threshold and self.kind != "batchtopk"):
            raise ConfigError(
                f"`threshold` is for batchtopk, and is 0 or more; got {self.threshold} "
                f"for {self.kind}."
            )

    @classmethod
    def from_tensors(
        cls,
        encoder: Tensor,
        bias: Tensor,
        directions: Tensor,
        offset: Tensor,
        kind: str = "relu",
        k: int | None = None,
        threshold: float = 0.0,
    ) -> "Crosscoder":
        """A crosscoder with float32 copies of these weights, on the device of `directions`."""
        encoder, bias, directions, offset = (
            weight.detach().to(directions.device, torch.float32, copy=True).contiguous()
            for weight in (encoder, bias, directions, offset)
        )
        return cls(encoder, bias, directions, offset, kind, k, float(threshold))

    def __repr__(self) -> str:
        latents, checkpoints, width = self.directions.shape
        return f"Crosscoder({self.kind}, {latents=}, k={self.k}, {checkpoints=}, {width=})"

    @property
    def weights(self) -> dict[str, Tensor]:
        """The four tensors, by name."""
        return {name: getattr(self, name) for name in WEIGHTS}

    def to(self, device: str | torch.device) -> "Crosscoder":
        """This crosscoder on another device."""
        moved: dict[str, Any] = {name: w.to(device) for name, w in self.weights.items()}
        return replace(self, **moved)

    def encode(self, x: Tensor) -> Tensor:
        """(samples, checkpoints, width) → (samples, latents), on the device of `x`."""
        checked(x, self.offset.shape)
        pre = torch.addmm(self.bias, x.flatten(1).to(self.encoder), self.encoder.flatten(1).T)
        if self.kind == "topk" and self.k:
            values, indices = pre.topk(self.k, sorted=False)
            pre = torch.zeros_like(pre).scatter_(1, indices, values)
        return torch.threshold_(pre, self.threshold, 0).to(x.device)

    def decode(self, latents: Tensor) -> Tensor:
        """(samples, latents) → (samples, checkpoints, width), on the device of `latents`."""
        if latents.ndim != 2 or latents.shape[1] != len(self.bias):
            raise DataError(
                f"Latents must have shape (samples, {len(self.bias)}), not {tuple(latents.shape)}."
            )
        x = torch.tensordot(latents.to(self.directions), self.directions, dims=1) + self.offset
        return x.to(latents.device)

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write this crosscoder into `folder`, replacing one that was saved there before."""
        settings = {"kind": self.kind, "k": self.k and int(self.k), "threshold": self.threshold}
        files.write(Path(folder) / files.CROSSCODER, self.weights, settings)

    @classmethod
    def from_pretrained(cls, source: str | PathLike[str], **hub_options: Any) -> "Crosscoder":
        """Load from a folder, or from a Hugging Face repository ("user/name").

        `hub_options`, such as `revision` and `token`, go to `huggingface_hub.hf_hub_download`.
        """
        path = files.locate(source, **hub_options)
        weights, settings = files.read(path)
        try:
            kind, k, threshold = settings["kind"], settings["k"], float(settings["threshold"])
            return cls.from_tensors(**weights, kind=kind, k=k, threshold=threshold)
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{path} is not a valid crosscoder: {error}") from error

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload to a Hugging Face repository, made if need be, and return the commit's URL."""
        from huggingface_hub import HfApi

        hub = HfApi(token=token)
        repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
        with TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            commit = hub.upload_folder(repo_id=repo_id, folder_path=folder)
        return commit.commit_url
