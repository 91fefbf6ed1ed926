"""A site's features on one task's test images, as the store keeps them."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.attribution.observation import Observation
from cl_interp.store.shards import Shard

_SPARSE = ("latents", "blame")


@dataclass(frozen=True)
class OnImages:
    """The fields of `Observation` that are about single images or classes."""

    latents: Float[Tensor, "image feature"]
    blame: Float[Tensor, "image feature"]
    class_support: Float[Tensor, "2 label feature"]

    @classmethod
    def of(cls, seen: Observation) -> "OnImages":
        """What is kept of an observation."""
        return cls(seen.latents, seen.blame, seen.class_support)

    def to_shard(self) -> Shard:
        """Sparse tensors become their indices and values."""
        tensors = {"class_support": self.class_support}
        for name in _SPARSE:
            sparse = getattr(self, name)
            tensors |= {
                f"{name}/indices": sparse.indices().int(),
                f"{name}/values": sparse.values(),
            }
        return Shard(tensors, {"shape": list(self.latents.shape)})

    @classmethod
    def from_shard(cls, shard: Shard) -> "OnImages":
        """The inverse of `to_shard`, on the CPU."""

        def sparse(name: str) -> Tensor:
            parts = shard.tensors[f"{name}/indices"], shard.tensors[f"{name}/values"]
            shape = shard.meta["shape"]
            return torch.sparse_coo_tensor(*parts, shape, check_invariants=False, is_coalesced=True)

        return cls(sparse("latents"), sparse("blame"), shard.tensors["class_support"])
