"""A crosscoder with its gauge fixed: the features that everything later measures."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.store.shards import Shard
from crosscoders import Crosscoder


@dataclass(frozen=True)
class Dictionary:
    """Features are a crosscoder's live latents, scaled to unit RMS."""

    coder: Crosscoder
    """It reads both checkpoints' activations, less `means`."""
    means: Float[Tensor, "2 position width"]
    live: Int[Tensor, " feature"]
    scale: Float[Tensor, " feature"]
    directions: Float[Tensor, "checkpoint feature width"]
    """In the model's units, from the earlier checkpoint to the later."""
    old: Tensor
    """Whether the old task uses each feature; the others are there for the later tasks alone."""

    def features(self, centred: Float[Tensor, "*row 2 width"]) -> Float[Tensor, "*row feature"]:
        """The features' values, from centred activations."""
        latents = self.coder.encode(centred.flatten(0, -3))[:, self.live] * self.scale
        return latents.reshape(*centred.shape[:-2], len(self.live))

    def encode(
        self,
        before: Float[Tensor, "image position width"],
        after: Float[Tensor, "image position width"],
    ) -> Float[Tensor, "image position feature"]:
        """The features' values, from the two checkpoints' activations at every position."""
        return self.features(torch.stack([before - self.means[0], after - self.means[1]], 2))

    def to_shard(self) -> Shard:
        """Its form in the store."""
        own = {name: x for name, x in vars(self).items() if name != "coder"}
        weights = {f"coder.{name}": x for name, x in self.coder.weights.items()}
        return Shard(own | weights, {"kind": self.coder.kind, "k": self.coder.k})

    @classmethod
    def from_shard(cls, shard: Shard, device: torch.device) -> "Dictionary":
        """The inverse of `to_shard`."""
        tensors = {name: x.to(device, copy=True) for name, x in shard.tensors.items()}
        weights = {
            name[6:]: tensors.pop(name) for name in shard.tensors if name.startswith("coder.")
        }
        return cls(Crosscoder.from_tensors(**weights, **shard.meta), **tensors)
