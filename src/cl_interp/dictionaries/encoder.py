"""From the checkpoints' activations to a dictionary's latents."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders import Crosscoder


@dataclass(frozen=True)
class Encoder:
    """A crosscoder or a sae-lens SAE, and the checkpoints that it reads, in order."""

    coder: Any
    """None for a dictionary with no features."""
    reads: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of latents."""
        if self.coder is None:
            return 0
        return len(self.coder.bias) if isinstance(self.coder, Crosscoder) else self.coder.cfg.d_sae

    @torch.no_grad()
    def __call__(self, activations: Mapping[int, Tensor]) -> Float[Tensor, "*row latent"]:
        """The latents, from each checkpoint's activations, (..., width)."""
        read = torch.stack([activations[s] for s in self.reads], -2)
        rows = read.reshape(-1, *read.shape[-2:])
        if self.coder is None:
            latents = rows[:, 0, :0]
        elif isinstance(self.coder, Crosscoder):
            latents = self.coder.encode(rows)
        else:
            # TransformerLens can load a model so that its residual stream has mean zero.
            loading = self.coder.cfg.metadata.model_from_pretrained_kwargs or {}
            if loading.get("center_writing_weights") and "resid" in str(
                self.coder.cfg.metadata.hook_name
            ):
                rows = rows - rows.mean(-1, keepdim=True)
            latents = self.coder.encode(rows.flatten(1).to(self.coder.W_enc)).to(rows)
        return latents.reshape(*read.shape[:-2], self.size)
