"""The trained dictionary, in the activations' own units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from crosscoders import files
from crosscoders.activations import checked, is_finite
from crosscoders.config import BATCH_TOP_K, check_k, check_kind, check_prefixes
from crosscoders.errors import ConfigError, DataError, FormatError
from crosscoders.products import linear
from crosscoders.selection import top_positive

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
    """"relu" keeps positive values, "topk" a row's `k` largest of those, and the other kinds
    those above `threshold`."""

    k: int | None = None
    threshold: float | Tensor = 0.0
    """For jumprelu, one for each latent."""

    prefixes: tuple[int, ...] = ()
    """For matryoshka: so many of the first latents are a dictionary by themselves."""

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
        self._check_threshold()
        if self.prefixes:
            check_prefixes(self.prefixes, self.kind, shape[0])

    def _check_threshold(self) -> None:
        values = torch.as_tensor(self.threshold)
        shape = self.bias.shape if self.kind == "jumprelu" else ()
        allowed = self.kind in ("jumprelu", *BATCH_TOP_K) or not values.any()
        if not (allowed and values.shape == shape and ((values >= 0) & (values < math.inf)).all()):
            raise ConfigError(
                "`threshold` is for batchtopk and matryoshka, as one number, or for jumprelu, as "
                f"one for each latent, and is 0 or more; got {self.threshold} for {self.kind}."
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
        threshold: float | Tensor = 0.0,
        prefixes: Sequence[int] = (),
    ) -> "Crosscoder":
        """A crosscoder with float32 copies of these weights, on the device of `directions`."""

        def copied(weight: Tensor) -> Tensor:
            return weight.detach().to(directions.device, torch.float32, copy=True).contiguous()

        threshold = copied(torch.as_tensor(threshold)) if kind == "jumprelu" else float(threshold)
        weights = copied(encoder), copied(bias), copied(directions), copied(offset)
        return cls(*weights, kind, k, threshold, tuple(prefixes))

    def __repr__(self) -> str:
        latents, checkpoints, width = self.directions.shape
        return f"Crosscoder({self.kind}, {latents=}, k={self.k}, {checkpoints=}, {width=})"

    @property
    def weights(self) -> dict[str, Tensor]:
        """The four tensors, by name."""
        return {name: getattr(self, name) for name in WEIGHTS}

    def parts(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The arguments of `from_tensors`: those that are tensors, and those that JSON can hold."""
        settings: dict[str, Any] = {"kind": self.kind, "k": self.k and int(self.k)}
        if self.prefixes:
            settings["prefixes"] = [int(size) for size in self.prefixes]
        if isinstance(self.threshold, Tensor):
            return self.weights | {"threshold": self.threshold}, settings
        return self.weights, settings | {"threshold": self.threshold}

    def to(self, device: str | torch.device) -> "Crosscoder":
        """This crosscoder on another device."""
        moved: dict[str, Any] = {name: w.to(device) for name, w in self.parts()[0].items()}
        return replace(self, **moved)

    def encode(self, x: Tensor) -> Tensor:
        """(samples, checkpoints, width) → (samples, latents), on the device of `x`."""
        checked(x, self.offset.shape)
        pre = linear(x.flatten(1).to(self.encoder), self.encoder.flatten(1), self.bias)
        if isinstance(self.threshold, Tensor):
            return pre.where(pre > self.threshold, 0).to(x.device)
        if self.kind == "topk" and self.k and pre.is_cpu and pre.dtype == torch.float32:
            pre = pre.contiguous()
            active = torch.from_numpy(top_positive(pre.detach(), self.k))
            return torch.zeros_like(pre).put_(active, pre.take(active)).to(x.device)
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
        files.write(Path(folder) / files.CROSSCODER, *self.parts())

    @classmethod
    def from_pretrained(cls, source: str | PathLike[str], **hub_options: Any) -> "Crosscoder":
        """Load from a folder, or from a Hugging Face repository ("user/name").

        `hub_options`, such as `revision` and `token`, go to `huggingface_hub.hf_hub_download`.
        """
        path = files.locate(source, **hub_options)
        weights, settings = files.read(path)
        try:
            threshold = (
                weights["threshold"] if "threshold" in weights else float(settings["threshold"])
            )
            encoder, bias, directions, offset = (weights[name] for name in WEIGHTS)
            kind, k, prefixes = settings["kind"], settings["k"], settings.get("prefixes", ())
            return cls.from_tensors(encoder, bias, directions, offset, kind, k, threshold, prefixes)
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
