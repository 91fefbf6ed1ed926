"""One fit's rows, their principal axes, and crosscoders that read those."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

import crosscoders
from crosscoders import Crosscoder

NEARLY_ALL = 0.995
"""The share of the variance that a dictionary sets out to explain."""


@dataclass(frozen=True)
class Sample:
    """Centred activations at two checkpoints: the old task's rows, and the later tasks'."""

    old: Float[Tensor, "row 2 width"]
    later: Float[Tensor, "later 2 width"]

    @cached_property
    def rows(self) -> Float[Tensor, "all 2 width"]:
        """Both, in that order."""
        return torch.cat([self.old, self.later])

    @cached_property
    def _mean(self) -> Float[Tensor, " input"]:
        return self.rows.mean(0).flatten()

    @cached_property
    def _axes(self) -> tuple[Tensor, Tensor]:
        """Variances, falling, and the axes. Each checkpoint is first scaled to the same
        variance."""
        centred = self.rows - self.rows.mean(0)
        spread = centred.square().sum(2, keepdim=True).mean(0).sqrt()
        weight = torch.where(spread > 1e-6 * spread.max(), 1 / spread, 0)
        x = (centred * weight).flatten(1)
        variances, axes = torch.linalg.eigh((x.T @ x / len(x)).double())
        axes = axes.flip(1).T.to(x) * weight.expand(centred.shape[1:]).flatten()
        return variances.flip(0).to(x).clamp_min(1e-12), axes

    @property
    def variances(self) -> Float[Tensor, " axis"]:
        """Along each principal axis."""
        return self._axes[0]

    def rank(self, share: float, most: int) -> int:
        """How many axes hold this share of the variance, as far as the rows can tell them apart."""
        held = self.variances.cumsum(0)
        needed = int((held < share * held[-1]).sum()) + 1
        return min(needed, len(held), most, max(len(self.rows) // 8, 1))

    def _whitening(self, rank: int) -> Float[Tensor, "axis input"]:
        return self._axes[1][:rank] / self.variances[:rank, None].sqrt()

    def whitened(self, rank: int) -> Float[Tensor, "all axis"]:
        """Each row's coordinates along the leading axes, with unit variance."""
        whitening = self._whitening(rank)
        return self.rows.flatten(1) @ whitening.T - whitening @ self._mean

    def crosscoder(
        self,
        encoder: Float[Tensor, "latent axis"],
        bias: Float[Tensor, " latent"],
        kind: str = "relu",
        k: int | None = None,
    ) -> Crosscoder:
        """The crosscoder of the activations that has this encoder of the whitened coordinates, and
        least-squares directions."""
        encoder = encoder.to(self.rows) @ self._whitening(encoder.shape[1])
        bias = bias.to(encoder) - encoder @ self._mean
        encoder = encoder.unflatten(1, self.rows.shape[1:])
        coder = Crosscoder.from_tensors(encoder, bias, encoder, self.rows[0], kind, k)
        return crosscoders.refit(coder, self.rows)
