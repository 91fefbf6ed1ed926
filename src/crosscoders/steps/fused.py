"""The step for large dictionaries on a GPU.

A profile of the dense step is mostly `topk` and passes over the weights, so those are Triton
kernels. The weights' gradients stay dense products: tensor cores do them about as fast as a sparse
kernel could, in a fixed order, however unevenly the latents fire.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from crosscoders.scaling import row_weights
from crosscoders.steps.dense import DenseStep
from crosscoders.steps.loss import WEAK
from crosscoders.steps.update import ENCODER_RATE, MEMORY, Gradients

MAX_LATENTS, MAX_K = 2**16, 128
"""The limits of the top-k kernel, which packs a bfloat16 value and its latent into 32 bits."""


class FusedStep(DenseStep):
    """Fuses the updates of every kind, and the forward and backward pass of topk in bfloat16."""

    def gradients(self, x: Float[Tensor, "row unit"], penalty: Tensor | float) -> Gradients:
        """The gradients on `x`, with λ = `penalty`."""
        (latents, units), k = self.encoder.shape, self.recipe.k
        fits = latents <= MAX_LATENTS and k <= MAX_K
        if not (fits and self.recipe.kind == "topk" and self.dtype == torch.bfloat16):
            return super().gradients(x, penalty)
        weight, x = row_weights(x), x.to(self.dtype).contiguous()
        pre = self.preactivations(x)
        slots = max(8, triton.next_power_of_2(k))
        groups = max(2 * slots, triton.next_power_of_2(int((latents * slots) ** 0.5)) // 2)
        size = max(2, triton.next_power_of_2(triton.cdiv(latents, groups)))
        keys = torch.empty(len(x), slots, dtype=torch.int32, device=x.device)
        _select[(len(x),)](pre.view(torch.int16), keys, latents, slots, groups, size, num_warps=2)

        z, dz, residual = pre.zero_(), torch.zeros_like(pre), torch.empty_like(x)
        fired = torch.zeros(latents, dtype=torch.int32, device=x.device)
        _decode[(len(x),)](
            *(keys, x, weight, penalty * weight.sqrt(), self.decoder, self.state.offset),
            *(residual, z, dz, fired),
            *(latents, units, k, slots, max(32, 4096 // slots), WEAK),
        )
        bias, offset = dz.sum(0, dtype=torch.float32), residual.sum(0, keepdim=True).float()
        return Gradients(residual, fired, bias, offset, self.products(x, z, dz, residual[:, None]))

    def move_encoder(
        self, block: slice, gradient: Tensor, bias_part: Tensor, rate: Tensor | float
    ) -> None:
        """Update the encoder."""
        moment = self.state.encoder_moment
        _move(self.state.encoder, self.encoder, moment, gradient, bias_part, ENCODER_RATE * rate)

    def move_decoder(self, block: slice, gradient: Tensor, rate: Tensor | float) -> None:
        """Update the decoder, and bring its rows back to length 1."""
        _move(self.state.decoder, self.decoder, self.state.decoder_moment, gradient, None, rate)


def _move(
    rows: Tensor,
    copy: Tensor,
    moment: Tensor,
    gradient: Tensor,
    bias_part: Tensor | None,
    rate: Tensor | float,
) -> None:
    padded = triton.next_power_of_2(rows.shape[1])
    _move_row[(len(rows),)](
        *(rows, copy, moment, gradient, bias_part, torch.as_tensor(rate, device=rows.device)),
        *(rows.shape[1], padded, MEMORY, bias_part is None),
        num_warps=min(16, max(1, padded // 512)),
    )


def _kernel(function: Callable[..., None]) -> Any:
    """Compile the function itself, and not a run-time type checker's wrapper of it."""
    return triton.jit(inspect.unwrap(function))


@_kernel
def _select(
    pre: tl.tensor,
    keys: tl.tensor,
    latents: tl.tensor,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """A row's largest (value bits << 16 | latent), in two stages as in `selection`."""
    row = tl.program_id(0).to(tl.int64)
    pre += row * latents
    members = tl.arange(0, SIZE)[:, None] * GROUPS
    latent = members + tl.arange(0, GROUPS)[None, :]
    bits = tl.load(pre + latent, latent < latents, other=-1).to(tl.int32)
    best = tl.topk(tl.max(bits << 16 | latent & 0xFFFF, 0), SLOTS) & (GROUPS - 1)
    candidate = tl.reshape(members + best[None, :], SIZE * SLOTS)
    value = tl.load(pre + candidate, candidate < latents, other=-1).to(tl.int32)
    tl.store(
        keys + row * SLOTS + tl.arange(0, SLOTS), tl.topk(value << 16 | candidate & 0xFFFF, SLOTS)
    )


@_kernel
def _decode(
    keys: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    penalty: tl.tensor,
    decoder: tl.tensor,
    offset: tl.tensor,
    residual: tl.tensor,
    dense_z: tl.tensor,
    dense_dz: tl.tensor,
    fired: tl.tensor,
    latents: tl.tensor,
    units: tl.tensor,
    k: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    WEAK: tl.constexpr,
) -> None:
    """A row's residual and its latents' gradients, in one read of the active directions."""
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    key = tl.load(keys + row * SLOTS + slot)
    active = (slot < k) & (key > 0xFFFF)
    latent = (key & 0xFFFF).to(tl.int64)
    z = tl.where(active, (key >> 16 << 16).to(tl.float32, bitcast=True), 0.0)
    w = tl.load(weight + row)
    products = tl.zeros((SLOTS, BLOCK), tl.float32)
    for first in range(0, units, BLOCK):
        unit = first + tl.arange(0, BLOCK)
        inside = unit < units
        places = latent[:, None] * units + unit[None, :]
        tile = tl.load(decoder + places, active[:, None] & inside[None, :], other=0.0).to(
            tl.float32
        )
        target = tl.load(x + row * units + unit, inside, other=0.0).to(tl.float32)
        r = w * (tl.sum(z[:, None] * tile, 0) + tl.load(offset + unit, inside, other=0.0) - target)
        tl.store(residual + row * units + unit, r, inside)
        products += tile * r[None, :]
    dz = tl.sum(products, 1) + tl.load(penalty + row) * tl.exp(-z / WEAK)
    tl.store(dense_z + row * latents + latent, z, active)
    tl.store(dense_dz + row * latents + latent, dz, active)
    tl.atomic_add(fired + latent, 1, active, sem="relaxed")


@_kernel
def _move_row(
    rows: tl.tensor,
    copy: tl.tensor,
    moments: tl.tensor,
    gradients: tl.tensor,
    bias_part: tl.tensor,
    rate: tl.tensor,
    units: tl.tensor,
    PADDED: tl.constexpr,
    MEMORY: tl.constexpr,
    DECODER: tl.constexpr,
) -> None:
    """`Step.move_encoder` or `move_decoder` for one latent, in one pass."""
    latent, inside = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED) < units
    places = latent * units + tl.arange(0, PADDED)
    gradient = tl.load(gradients + places, inside, other=0.0).to(tl.float32)
    row, moment = tl.load(rows + places, inside, other=0.0), tl.load(moments + latent)
    square = tl.sum(gradient * gradient)
    if not DECODER:
        square += tl.load(bias_part + latent)
    moment = tl.maximum(MEMORY * moment + (1 - MEMORY) * square, 1e-20)
    row -= tl.load(rate) * tl.rsqrt(moment) * gradient
    if DECODER:
        row /= tl.maximum(tl.sqrt(tl.sum(row * row)), 1e-12)
    tl.debug_barrier()  # Every warp has read the old moment.
    tl.store(moments + latent, moment)
    tl.store(rows + places, row, inside)
    tl.store(copy + places, row, inside)
