"""The step in dense products, for any kind and device."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders.scaling import row_weights
from crosscoders.steps.loss import WEAK, residuals, threshold_slopes
from crosscoders.steps.update import Gradients, Step


class DenseStep(Step):
    """Holds every latent's value on every row."""

    def gradients(self, x: Float[Tensor, "row unit"], penalty: Tensor | float) -> Gradients:
        """The gradients on `x`, with λ = `penalty`."""
        weight, x, kind = row_weights(x), x.to(self.dtype), self.recipe.kind
        pre = self.preactivations(x)
        z, groups = self._activations(pre), self._groups
        parts = _joined([(z[:, some] @ self.decoder[some])[:, None] for some in groups])
        residual, slopes, offset = residuals(parts, x, self.state.offset[None], weight)
        dz = _joined([slopes[:, n] @ self.decoder[some].T for n, some in enumerate(groups)])
        active, threshold = z.sign(), None
        if kind == "jumprelu":
            threshold = threshold_slopes(pre, self.state.threshold, dz, penalty).sum(0)
        elif self.recipe.l1 != 0:
            slope = active if kind == "relu" else (z / -WEAK).exp_()
            dz.addcmul_(slope, (penalty * weight.sqrt()).to(self.dtype))
        dz.mul_(active)
        fired, blocks = active.sum(0, dtype=torch.float32), self.products(x, z, dz, slopes)
        return Gradients(residual, fired, dz.sum(0).float(), offset, blocks, threshold)

    def preactivations(self, x: Tensor) -> Float[Tensor, "row latent"]:
        """The encoder's product."""
        return torch.addmm(self.state.bias.to(self.dtype), x, self.encoder.T)

    def products(
        self, x: Tensor, z: Tensor, dz: Tensor, slopes: Float[Tensor, "row prefix unit"]
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Both matrices' gradients, as one block."""
        decoder = [z[:, some].T @ slopes[:, n] for n, some in enumerate(self._groups)]
        yield slice(None), dz.T @ x, _joined(decoder, 0)

    @property
    def _groups(self) -> list[slice]:
        """The latents that each prefix adds."""
        return [slice(*ends) for ends in pairwise([0, *self.recipe.prefixes, None])]

    def _activations(self, pre: Float[Tensor, "row latent"]) -> Float[Tensor, "row latent"]:
        """In place of `pre`, but for jumprelu."""
        if self.recipe.kind == "jumprelu":
            return pre * (pre > self.state.threshold)
        z = pre.relu_()
        if self.recipe.kind != "relu":
            pools = z if self.recipe.kind == "topk" else z.view(1, -1)
            values, indices = pools.topk(self.recipe.k * len(z) // len(pools), sorted=False)
            pools.zero_().scatter_(1, indices, values)
        return z


def _joined(parts: list[Tensor], axis: int = 1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
