"""Everything that training changes, and its translation to and from a `Crosscoder`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders.config import Recipe
from crosscoders.model import Crosscoder
from crosscoders.scaling import Scaling


@dataclass(frozen=True)
class State:
    """Float32 tensors in training units, updated in place. The decoder's rows have length 1.

    It can hold several fits, one after another along the first axis of every tensor.
    """

    encoder: Float[Tensor, "latent unit"]
    bias: Float[Tensor, " latent"]
    decoder: Float[Tensor, "latent unit"]
    offset: Float[Tensor, " fit_and_unit"]

    encoder_moment: Float[Tensor, " latent"]
    """Running mean of the squared length of each row's gradient; likewise the next two."""

    decoder_moment: Float[Tensor, " latent"]
    offset_moment: Float[Tensor, " fit"]

    frequency: Float[Tensor, " latent"]
    """Running share of the rows on which each latent fires."""

    steered_l1: Float[Tensor, " fit"]

    threshold: Float[Tensor, " latent"]
    """Zero, but for jumprelu."""

    threshold_moment: Float[Tensor, " latent"]

    @property
    def fits(self) -> int:
        """How many dictionaries it holds."""
        return len(self.offset_moment)

    @classmethod
    def joined(cls, states: Sequence["State"]) -> "State":
        """A copy of states of one shape, as one."""
        return cls(*map(torch.cat, zip(*(vars(state).values() for state in states), strict=True)))

    def split(self) -> list["State"]:
        """The inverse of `joined`."""
        parts = (tensor.chunk(self.fits) for tensor in vars(self).values())
        return [State(*tensors) for tensors in zip(*parts, strict=True)]

    @classmethod
    def fresh(cls, encoder: Tensor, bias: Tensor, decoder: Tensor, offset: Tensor) -> "State":
        """These weights, before any step."""
        return cls(
            encoder.contiguous(),
            bias,
            decoder.contiguous(),
            offset,
            encoder_moment=torch.zeros_like(bias),
            decoder_moment=torch.zeros_like(bias),
            offset_moment=bias.new_zeros(1),
            frequency=torch.zeros_like(bias),
            steered_l1=bias.new_full((1,), 0.05),
            threshold=torch.zeros_like(bias),
            threshold_moment=torch.zeros_like(bias),
        )

    @classmethod
    def from_crosscoder(cls, coder: Crosscoder, scaling: Scaling) -> "State":
        """The weights of `coder`, with each direction's length moved into its encoder."""
        decoder = (coder.directions / scaling.scale).flatten(1)
        length = decoder.norm(dim=1)
        length = torch.where(length > 0, length, 1)
        state = cls.fresh(
            encoder=(coder.encoder * scaling.scale).flatten(1) * length[:, None],
            bias=(coder.bias + coder.encoder.flatten(1) @ scaling.centre.flatten()) * length,
            decoder=decoder / length[:, None],
            offset=scaling.apply(coder.offset[None])[0],
        )
        if coder.kind == "jumprelu":
            state.threshold.copy_(coder.threshold * length)
        return state

    def to_crosscoder(self, scaling: Scaling, recipe: Recipe) -> Crosscoder:
        """A copy of the weights in the activations' own units."""
        shape = scaling.centre.shape
        encoder = self.encoder.view(-1, *shape) / scaling.scale
        return Crosscoder(
            encoder=encoder,
            bias=self.bias - encoder.flatten(1) @ scaling.centre.flatten(),
            directions=self.decoder.view(-1, *shape) * scaling.scale,
            offset=self.offset.view(shape) * scaling.scale + scaling.centre,
            kind=recipe.kind,
            k=recipe.k,
            threshold=self.threshold.clone() if recipe.kind == "jumprelu" else 0.0,
            prefixes=recipe.prefixes,
        )
