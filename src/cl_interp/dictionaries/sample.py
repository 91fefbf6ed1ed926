"""One fit's rows, their principal axes, and crosscoders that read those."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.dictionaries.encoding import regressor
from crosscoders import Crosscoder

NEARLY_ALL = 0.995
"""The share of the variance that a dictionary sets out to explain."""
MAX_AXES = 128


@dataclass(frozen=True)
class Sample:
    """Centred activations at two checkpoints: the old task's rows, and then the later tasks'."""

    rows: Float[Tensor, "all 2 width"]
    old: int
    """How many of the rows, from the first, are the old task's."""

    @cached_property
    def _mean(self) -> Float[Tensor, " input"]:
        return self.rows.mean(0).flatten()

    @cached_property
    def _axes(self) -> tuple[Tensor, Tensor]:
        """Each axis's share of the variance, and the axes, with both checkpoints scaled alike."""
        centred = self.rows - self._mean.view_as(self.rows[0])
        spread = centred.norm(dim=2, keepdim=True).square().mean(0).sqrt()
        varies = spread > 1e-6 * spread.max()
        weight = torch.where(varies, 1 / (spread * varies.sum().sqrt()), 0)
        x = centred.mul_(weight).flatten(1)
        basis = _leading_span(x)
        scores = x @ basis
        variances, axes = torch.linalg.eigh((scores.T @ scores / len(x)).double())
        axes = axes.flip(1).T.to(x) @ basis.T * weight.expand(centred.shape[1:]).flatten()
        return variances.flip(0).to(x).clamp_min(1e-12), axes

    @property
    def variances(self) -> Float[Tensor, " axis"]:
        """The share of the variance along each leading principal axis."""
        return self._axes[0]

    def rank(self, share: float, most: int) -> int:
        """How many axes hold this share of the variance, as far as the rows can tell them apart."""
        needed = int((self.variances.cumsum(0) < share).sum()) + 1
        real = max(int((self.variances > 1e-9).sum()), 1)
        return min(needed, real, most, max(len(self.rows) // 8, 1))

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
        return self.refitted(Crosscoder.from_tensors(encoder, bias, encoder, self.rows[0], kind, k))

    def refitted(self, coder: Crosscoder) -> Crosscoder:
        """`coder` with the least-squares directions for these rows."""
        latents, shape = coder.encode(self.rows), self.rows.shape[1:]
        directions = regressor(latents) @ self.rows.flatten(1)
        offset = self._mean - latents.mean(0) @ directions
        return replace(coder, directions=directions.view(-1, *shape), offset=offset.view(shape))


def _leading_span(x: Float[Tensor, "row input"]) -> Float[Tensor, "input axis"]:
    """An orthonormal basis that holds the leading principal axes, by subspace iteration."""
    if x.shape[1] <= 3 * MAX_AXES:
        return torch.eye(x.shape[1]).to(x)
    basis = torch.randn(x.shape[1], MAX_AXES + 32, generator=torch.Generator().manual_seed(0)).to(x)
    for _ in range(4):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    return basis
