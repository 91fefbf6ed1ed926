"""The update that all steps share.

Each latent's row moves along its gradient, divided by that gradient's running length. This needs
one number a row where Adam needs two a weight, and so a third of the memory traffic.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, distributed

from crosscoders.config import STEERED, Recipe
from crosscoders.state import State

MEMORY = 0.9
"""The share of a gradient's running length that carries over to the next step."""

ENCODER_RATE, OFFSET_RATE, THRESHOLD_RATE = 0.4, 0.1, 0.2
"""Step lengths relative to the decoder's. A threshold moves by its logarithm."""

BIAS_INPUT = 0.25
"""The bias moves like an encoder weight whose input is this constant."""

RARE, REVIVAL_RATE = 0.1, 0.02
"""A latent under this share of the mean frequency has its bias raised, at up to this rate."""

STEERING = 0.03
"""The most by which the log of an adaptive penalty moves in a step."""


@dataclass(frozen=True)
class Gradients:
    """The loss's gradients on one batch."""

    residual: Float[Tensor, "row unit"]
    """w r, of the whole dictionary."""

    fired: Shaped[Tensor, " latent"]
    bias: Float[Tensor, " latent"]
    offset: Float[Tensor, "fit unit"]
    blocks: Iterable[tuple[slice, Tensor, Tensor]]
    """Some latents, with their encoder's and decoder's gradients. Computed only when asked for."""

    threshold: Float[Tensor, " latent"] | None = None
    """For jumprelu, the straight-through estimate for the threshold's logarithm."""


class Step(ABC):
    """Trains a `State` in place. It never waits for the device, so a CUDA graph can hold it."""

    def __init__(self, state: State, recipe: Recipe, dtype: torch.dtype, distributed: bool) -> None:
        self.state, self.recipe, self.dtype, self.distributed = state, recipe, dtype, distributed
        # Copies in the products' precision; in float32 they are the weights themselves.
        self.encoder, self.decoder = state.encoder.to(dtype), state.decoder.to(dtype)

    @abstractmethod
    def gradients(self, x: Float[Tensor, "row unit"], penalty: Tensor | float) -> Gradients:
        """The gradients on `x`, with λ = `penalty`."""

    def __call__(self, x: Float[Tensor, "row unit"], lr_scale: Tensor | float) -> None:
        """Take one step, at `lr_scale` times the peak learning rate, on this process's part of
        `x`."""
        state, recipe, rows = self.state, self.recipe, len(x) // self.state.fits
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

        offset = self._total(gradients.offset)
        state.offset_moment.lerp_(offset.square().sum(1), 1 - MEMORY)
        state.offset.view_as(offset).addcmul_(
            offset, _step(state.offset_moment, rate)[:, None], value=OFFSET_RATE
        )
        if gradients.threshold is not None:
            threshold = self._total(gradients.threshold)
            state.threshold_moment.lerp_(threshold.square(), 1 - MEMORY)
            change = threshold * _step(state.threshold_moment, THRESHOLD_RATE * rate)
            state.threshold.mul_(change.exp_())
        self._regulate_firing(self._total(gradients.fired) / rows, rate)

    def _regulate_firing(self, frequency: Float[Tensor, " latent"], rate: Tensor | float) -> None:
        """Revive rare latents, and steer an adaptive penalty toward `k` active ones."""
        state, recipe = self.state, self.recipe
        state.frequency.lerp_(frequency, 1 / recipe.window)
        if recipe.revive:
            floor = RARE * recipe.k * state.fits / len(frequency)
            lack = (floor - state.frequency).relu_().mul_(rate)
            if recipe.kind == "jumprelu":  # With a bias near its threshold it would always fire.
                state.threshold.mul_(lack.mul_(-THRESHOLD_RATE / floor).exp_())
            else:
                state.bias.add_(lack, alpha=REVIVAL_RATE / floor)
        if recipe.l1 is None:
            excess = (frequency.sum() / recipe.k - 1).clamp_(-1, 1)
            factor = excess.mul_(STEERING).exp_()
            state.steered_l1.mul_(factor).clamp_(1e-4, 1)
            if recipe.kind == "jumprelu":  # Left to follow the penalty, they would overshoot.
                state.threshold.mul_(factor)

    def penalty(self, lr_scale: Tensor | float) -> Tensor | float:
        """λ"""
        if self.recipe.l1 is None:
            return self.state.steered_l1
        return self.recipe.l1 * (1.0 if self.recipe.kind in STEERED else lr_scale)

    def move_encoder(
        self, block: slice, gradient: Tensor, bias_part: Tensor, rate: Tensor | float
    ) -> None:
        """Update some rows of the encoder. The bias adds `bias_part` to the squared length."""
        gradient, moment = gradient.float(), self.state.encoder_moment[block]
        moment.lerp_(gradient.norm(dim=1).square_().add_(bias_part), 1 - MEMORY)
        rows = self.state.encoder[block]
        rows.addcmul_(gradient, _step(moment, rate)[:, None], value=ENCODER_RATE)
        _round(rows, self.encoder[block])

    def move_decoder(self, block: slice, gradient: Tensor, rate: Tensor | float) -> None:
        """Update some rows of the decoder, and bring them back to length 1."""
        gradient, moment = gradient.float(), self.state.decoder_moment[block]
        moment.lerp_(gradient.norm(dim=1).square_(), 1 - MEMORY)
        rows = self.state.decoder[block].addcmul_(gradient, _step(moment, rate)[:, None])
        rows.mul_(rows.norm(dim=1, keepdim=True).clamp_min_(1e-12).reciprocal_())
        _round(rows, self.decoder[block])

    def tie(self, strength: float) -> None:
        """Shrink the part of each encoder row that is not along its decoder direction, by the
        factor exp(−strength)."""
        encoder, decoder, kept = self.state.encoder, self.state.decoder, math.exp(-strength)
        along = torch.bmm(encoder[:, None], decoder[:, :, None])[:, 0]
        _round(encoder.mul_(kept).addcmul_(decoder, along, value=1 - kept), self.encoder)

    def _total(self, part: Tensor) -> Tensor:
        """The sum of `part` over the processes."""
        if self.distributed:
            distributed.all_reduce(part := part.float())
        return part


def _round(rows: Tensor, copy: Tensor) -> None:
    if copy.dtype != rows.dtype:
        copy.copy_(rows)


def _step(moment: Tensor, rate: Tensor | float) -> Tensor:
    """The factor that turns a gradient into a step downhill. The floor keeps denormals out."""
    return moment.clamp_min_(1e-20).rsqrt().mul_(-rate)
