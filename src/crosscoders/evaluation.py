"""How well a crosscoder explains activations."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Float64
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.activations import Activations, blocks
from crosscoders.model import Crosscoder


@dataclass(frozen=True)
class Evaluation:
    """A crosscoder's quality on some rows."""

    fvu: Float64[Tensor, " checkpoint"]
    """Fraction of each checkpoint's variance, about its mean, that is left unexplained. For a
    checkpoint without variance: 0 if it is reproduced exactly, and otherwise 1."""

    frequency: Float64[Tensor, " latent"]
    """Share of the rows on which each latent fires."""

    @property
    def l0(self) -> float:
        """Mean number of latents that fire on a row."""
        return float(self.frequency.sum())

    @property
    def dead(self) -> float:
        """Share of the latents that fire on no row."""
        return float((self.frequency == 0).double().mean())


@torch.no_grad()
def evaluate(coder: Crosscoder, activations: Activations) -> Evaluation:
    """Measure `coder` in one pass. Sums are in float64, so the batching does not matter."""
    count, origin = 0, None
    total = torch.zeros_like(coder.offset, dtype=torch.float64)
    squares, error = torch.zeros_like(total[:, 0]), torch.zeros_like(total[:, 0])
    fired = torch.zeros_like(coder.bias, dtype=torch.float64)
    for block in blocks(activations, coder.offset.shape, len(coder.bias)):
        x = block.to(total)
        latents = coder.encode(x)
        origin = x[0].clone() if origin is None else origin
        count += len(x)
        total += (x - origin).sum(0)
        squares += (x - origin).square().sum((0, 2))
        error += (x - coder.decode(latents)).square().sum((0, 2))
        fired += latents.sign().sum(0)
    variance = squares - total.square().sum(1) / count
    fvu = torch.where(variance > 0, error / variance, error.sign())
    return Evaluation(fvu.cpu(), fired.cpu() / count)


def correlations(
    latents: Float[Tensor, "row latent"], others: Float[Tensor, "row other"]
) -> Float[Tensor, "latent other"]:
    """Pearson correlations between two sets of latents on the same rows, dense or sparse. They are
    0 for a latent that never varies."""
    first, second = (x.to_dense() for x in (latents, others))
    first, second = first - first.mean(0), normalize(second - second.mean(0), dim=0, eps=1e-30)
    # With one side centred the other need not be, so a sparse one stays sparse.
    products = (latents if latents.is_sparse else first).T @ second
    lengths = first.norm(dim=0)[:, None]
    return torch.where(lengths > 0, products / lengths, 0)
