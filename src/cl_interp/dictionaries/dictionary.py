"""A site's features: what everything later measures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.checkpoints.names import under
from cl_interp.dictionaries.encoder import Encoder
from cl_interp.features.recovery import Probes, Recovery
from cl_interp.store.shards import Shard


@dataclass(frozen=True)
class ProbeScores:
    """What one checkpoint, alone, tells of the features."""

    probes: Probes
    recovery: Recovery
    """The probes' scores on test images."""
    shuffled: Recovery
    """The scores of probes that were fitted to shuffled latents."""


@dataclass(frozen=True)
class Dictionary:
    """The features of one site. Each keeps its number through all checkpoints and tasks."""

    encoder: Encoder
    tokens: str | int
    """The study's key. A dictionary of the "class" token, or of the "pooled" positions, speaks of
    those alone."""
    offsets: Float[Tensor, "checkpoint position width"]
    """Taken from the activations before they are encoded."""
    scale: Float[Tensor, " feature"]
    """Gives each latent unit RMS. It is zero for one that hardly ever fires."""
    directions: Float[Tensor, "checkpoint feature width"]
    """The least-squares decoder, in the model's units."""
    usage: Float[Tensor, "task feature"]
    """Each feature's RMS on each task's training images."""
    stability: Float[Tensor, " feature"]
    """NaN in a dictionary that the user brought."""
    probe_scores: Sequence[ProbeScores]
    """One for each checkpoint."""

    @property
    def coder(self) -> Any:
        """The crosscoder or SAE behind the features, or None if there are no features."""
        return self.encoder.coder

    def __len__(self) -> int:
        return len(self.scale)

    def encode(self, activations: Mapping[int, Tensor]) -> Float[Tensor, "image position feature"]:
        """The features' values, from the (image, position, width) activations at each checkpoint
        in `encoder.reads`."""
        read = {s: self._read(activations[s], s) for s in self.encoder.reads}
        return self._at_positions(self.encoder(read) * self.scale)

    def predict(
        self, activations: Float[Tensor, "image position width"], checkpoint: int
    ) -> Float[Tensor, "image position feature"]:
        """The features' values as predicted from one checkpoint alone."""
        probes = self.probe_scores[checkpoint].probes
        return self._at_positions(probes(self._read(activations, checkpoint)))

    def _read(self, activations: Tensor, checkpoint: int) -> Tensor:
        h = activations - self.offsets[checkpoint]
        if self.tokens == "pooled":
            return h.mean(1, keepdim=True)
        return h[:, :1] if self.tokens == "class" else h

    def _at_positions(self, latents: Tensor) -> Tensor:
        positions = self.offsets.shape[1]
        if self.tokens == "class":
            return torch.nn.functional.pad(latents, (0, 0, 0, positions - 1))
        return latents.expand(-1, positions, -1)

    def to_shard(self) -> Shard:
        """All but the encoder, as the store holds it."""
        tensors = {f"own/{name}": x for name, x in vars(self).items() if torch.is_tensor(x)}
        for checkpoint, reading in enumerate(self.probe_scores):
            for part, values in vars(reading).items():
                tensors |= {f"{checkpoint}/{part}/{name}": x for name, x in vars(values).items()}
        return Shard(tensors, {"tokens": self.tokens})

    @classmethod
    def from_shard(cls, shard: Shard, encoder: Encoder, device: torch.device) -> "Dictionary":
        """The inverse of `to_shard`."""
        tensors = {name: x.to(device, copy=True) for name, x in shard.tensors.items()}
        probe_scores = [
            ProbeScores(
                Probes(**under(tensors, f"{checkpoint}/probes/")),
                Recovery(**under(tensors, f"{checkpoint}/recovery/")),
                Recovery(**under(tensors, f"{checkpoint}/shuffled/")),
            )
            for checkpoint in range(len(tensors["own/directions"]))
        ]
        return cls(
            encoder, shard.meta["tokens"], **under(tensors, "own/"), probe_scores=probe_scores
        )
