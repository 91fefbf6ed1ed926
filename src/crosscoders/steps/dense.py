"""The step in dense products, for any kind and device, and the update that all steps share.

The loss is Σ_rows [ w ‖r‖² / 2 + √w λ Σ_latents ρ(z) ], with r the residual and w the row's weight.
For relu ρ(z) = z. Otherwise ρ(z) = τ (1 − exp(−z / τ)), which stops spare slots from being filled
with small corrections and leaves strong activations unshrunk.

Each latent's row moves along its gradient, divided by that gradient's running length. This needs
one number a row where Adam needs two a weight, and so a third of the memory traffic.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, distributed

from crosscoders.config import Recipe
from crosscoders.scaling import row_weights
from crosscoders.state import State

WEAK = 0.15
"""τ: the size up to which an activation counts as weak."""

MEMORY = 0.9
"""The share of a gradient's running length that carries over to the next step."""

ENCODER_RATE, OFFSET_RATE = 0.4, 0.1
"""Step lengths relative to the decoder's."""

BIAS_INPUT = 0.25
"""The bias moves like an encoder weight whose input is this constant."""

RARE, REVIVAL_RATE = 0.1, 0.02
"""A latent under this share of the mean frequency has its bias raised, at up to this rate."""

STEERING = 0.03
"""The most by which the log of an adaptive penalty moves in a step."""


@dataclass(frozen=True)
class Gradients:
    """The loss's gradients on one batch. The offset's is the sum of `residual`."""

    residual: Float[Tensor, "row unit"]
    """w r"""

    fired: Shaped[Tensor, " latent"]
    bias: Float[Tensor, " latent"]
    blocks: Iterable[tuple[slice, Tensor, Tensor]]
    """Some latents, with their encoder's and decoder's gradients. Computed only when asked for."""


class DenseStep:
    """Trains a `State` in place. It never waits for the device, so a CUDA graph can hold it."""

    def __init__(self, state: State, recipe: Recipe, dtype: torch.dtype, distributed: bool) -> None:
        self.state, self.recipe, self.dtype, self.distributed = state, recipe, dtype, distributed
        # Copies in the products' precision; in float32 they are the weights themselves.
        self.encoder, self.decoder = state.encoder.to(dtype), state.decoder.to(dtype)

    def __call__(self, x: Float[Tensor, "row unit"], lr_scale: Tensor | float) -> None:
        """Take one step, at `lr_scale` times the peak learning rate, on this process's part of
        `x`."""
        state, recipe, rows = self.state, self.recipe, len(x)
        if self.distributed:
            x = x[distributed.get_rank() :: distributed.get_world_size()]
        rate = recipe.learning_rate * lr_scale
        gradients = self.gradients(x, self.penalty(lr_scale))

        bias = self._total(gradients.bias)
        bias_part = (BIAS_INPUT * bias).square_()
        for block, encoder, decoder in gradients.blocks:
            self.move_encoder(block, self._total(encoder), bias_part[block], rate)
            self.move_decoder(block, self._total(decoder), rate)
        state.bias.addcmul_(
            bias, _step(state.encoder_moment, rate), value=ENCODER_RATE * BIAS_INPUT**2
        )

        offset = self._total(gradients.residual.sum(0).float())
        state.offset_moment.lerp_(offset.dot(offset), 1 - MEMORY)
        state.offset.addcmul_(offset, _step(state.offset_moment, rate), value=OFFSET_RATE)

        frequency = self._total(gradients.fired) / rows
        state.frequency.lerp_(frequency, 1 / recipe.window)
        if recipe.revive:
            floor = RARE * recipe.k / len(frequency)
            state.bias.add_(
                (floor - state.frequency).relu_().mul_(rate), alpha=REVIVAL_RATE / floor
            )
        if recipe.l1 is None:
            excess = (frequency.sum() / recipe.k - 1).clamp_(-1, 1)
            state.steered_l1.mul_(excess.mul_(STEERING).exp_()).clamp_(1e-4, 1)

    def penalty(self, lr_scale: Tensor | float) -> Tensor | float:
        """λ"""
        if self.recipe.l1 is None:
            return self.state.steered_l1
        return self.recipe.l1 * (1.0 if self.recipe.kind == "relu" else lr_scale)

    def gradients(self, x: Float[Tensor, "row unit"], penalty: Tensor | float) -> Gradients:
        """The gradients on `x`, with λ = `penalty`."""
        weight, x = row_weights(x), x.to(self.dtype)
        z = self.preactivations(x).relu_()
        if self.recipe.kind != "relu":
            pools = z if self.recipe.kind == "topk" else z.view(1, -1)
            values, indices = pools.topk(self.recipe.k * len(z) // len(pools), sorted=False)
            pools.zero_().scatter_(1, indices, values)
        residual = self.residual(z @ self.decoder, x, weight)
        active, dz = z.sign(), residual @ self.decoder.T
        if self.recipe.l1 != 0:
            slope = active if self.recipe.kind == "relu" else (z / -WEAK).exp_()
            dz.addcmul_(slope, (penalty * weight.sqrt()).to(self.dtype))
        dz.mul_(active)
        fired = active.sum(0, dtype=torch.float32)
        return Gradients(residual, fired, dz.sum(0).float(), self.products(x, z, dz, residual))

    def preactivations(self, x: Tensor, out: Tensor | None = None) -> Float[Tensor, "row latent"]:
        """The encoder's product."""
        return torch.addmm(self.state.bias.to(self.dtype), x, self.encoder.T, out=out)

    def residual(self, decoded: Tensor, x: Tensor, weight: Tensor) -> Float[Tensor, "row unit"]:
        """w r, computed in place of `decoded`."""
        return decoded.sub_(x).add_(self.state.offset.to(self.dtype)).mul_(weight.to(self.dtype))

    def products(
        self, x: Tensor, z: Tensor, dz: Tensor, residual: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Both matrices' gradients, as one block."""
        yield slice(None), dz.T @ x, z.T @ residual

    def move_encoder(
        self, block: slice, gradient: Tensor, bias_part: Tensor, rate: Tensor | float
    ) -> None:
        """Update some rows of the encoder. The bias adds `bias_part` to the squared length."""
        gradient, moment = gradient.float(), self.state.encoder_moment[block]
        moment.lerp_(gradient.norm(dim=1).square_().add_(bias_part), 1 - MEMORY)
        rows = self.state.encoder[block]
        rows.addcmul_(gradient, _step(moment, rate)[:, None], value=ENCODER_RATE)
        self._round(rows, self.encoder[block])

    def move_decoder(self, block: slice, gradient: Tensor, rate: Tensor | float) -> None:
        """Update some rows of the decoder, and bring them back to length 1."""
        gradient, moment = gradient.float(), self.state.decoder_moment[block]
        moment.lerp_(gradient.norm(dim=1).square_(), 1 - MEMORY)
        rows = self.state.decoder[block].addcmul_(gradient, _step(moment, rate)[:, None])
        rows.mul_(rows.norm(dim=1, keepdim=True).clamp_min_(1e-12).reciprocal_())
        self._round(rows, self.decoder[block])

    def _round(self, rows: Tensor, copy: Tensor) -> None:
        if copy.dtype != rows.dtype:
            copy.copy_(rows)

    def _total(self, part: Tensor) -> Tensor:
        """The sum of `part` over the processes."""
        if self.distributed:
            distributed.all_reduce(part := part.float())
        return part


def _step(moment: Tensor, rate: Tensor | float) -> Tensor:
    """The factor that turns a gradient into a step downhill. The floor keeps denormals out."""
    return moment.clamp_min_(1e-20).rsqrt().mul_(-rate)
