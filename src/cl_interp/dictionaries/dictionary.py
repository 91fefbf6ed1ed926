"""A crosscoder with its gauge fixed: the features that everything later measures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cl_interp.checkpoints.names import under
from cl_interp.dictionaries.encoding import encode
from cl_interp.store.shards import Shard
from crosscoders import Crosscoder


@dataclass(frozen=True)
class Dictionary:
    """Features are a crosscoder's live latents, scaled to unit RMS.

    They may be followed by a background: latents too faint for two fits to agree on any one, which
    take part in the account together and are not reported singly.
    """

    coder: Crosscoder
    """It reads both checkpoints' activations, less `means`."""
    size: int
    """How many features come before the background."""
    means: Float[Tensor, "2 position width"]
    live: Int[Tensor, " feature"]
    scale: Float[Tensor, " feature"]
    directions: Float[Tensor, "checkpoint feature width"]
    """In the model's units, from the earlier checkpoint to the later."""
    explained: Float[Tensor, " checkpoint"]
    """The share of each checkpoint's variance that they explain on the rows of the fit. It is lower
    between the ends, which the encoder does not read."""
    old: Bool[Tensor, " feature"]
    """Whether the old task uses each feature; the others are there for the later tasks alone."""

    def without_background(self) -> "Dictionary":
        """The features alone."""
        live, scale, old = (x[: self.size] for x in (self.live, self.scale, self.old))
        directions = self.directions[:, : self.size]
        return replace(self, live=live, scale=scale, old=old, directions=directions)

    def features(self, centred: Float[Tensor, "*row 2 width"]) -> Float[Tensor, "*row feature"]:
        """The features' values, from centred activations."""
        latents = encode(self.coder, centred.flatten(0, -3))[:, self.live] * self.scale
        return latents.reshape(*centred.shape[:-2], len(self.live))

    def encode(
        self,
        before: Float[Tensor, "image position width"],
        after: Float[Tensor, "image position width"],
    ) -> Float[Tensor, "image position feature"]:
        """The features' values, from the two checkpoints' activations at every position."""
        return self.features(torch.stack([before - self.means[0], after - self.means[1]], 2))


def to_shard(fits: Sequence[Dictionary]) -> Shard:
    """The form in the store of a pair's dictionaries."""
    tensors: dict[str, Tensor] = {}
    for n, fit in enumerate(fits):
        tensors |= {f"{n}/own/{name}": x for name, x in vars(fit).items() if torch.is_tensor(x)}
        tensors |= {f"{n}/coder/{name}": x for name, x in fit.coder.weights.items()}
    coders = [{"kind": fit.coder.kind, "k": fit.coder.k} for fit in fits]
    meta = {"coders": coders, "sizes": [fit.size for fit in fits]}
    return Shard({name: x.clone() for name, x in tensors.items()}, meta)


def from_shard(shard: Shard, device: torch.device) -> list[Dictionary]:
    """The inverse of `to_shard`."""
    tensors = {name: x.to(device, copy=True) for name, x in shard.tensors.items()}
    fits = []
    for n, (kind, size) in enumerate(zip(shard.meta["coders"], shard.meta["sizes"], strict=True)):
        coder = Crosscoder.from_tensors(**under(tensors, f"{n}/coder/"), **kind)
        fits.append(Dictionary(coder, size, **under(tensors, f"{n}/own/")))
    return fits
