"""The loss, and the parts of its gradient that do not depend on how latents are laid out.

It is Σ_rows [ w ‖r‖² / 2 + Σ_latents cost(z) ], with r the residual and w the row's weight.

- relu: the cost is √w λ z.
- topk, batchtopk and matryoshka: it is √w λ τ (1 − exp(−z / τ)), which stops spare slots from being
  filled with small corrections and leaves strong activations unshrunk. For matryoshka, ‖r‖² is the
  mean over the nested prefixes of the dictionary (Bussmann et al., 2025).
- jumprelu: it is λ² / 2 for each active latent, at which a lone latent's best threshold is λ. The
  thresholds get a straight-through gradient (Rajamanoharan et al., 2024).
"""

import torch
from jaxtyping import Float
from torch import Tensor

WEAK = 0.15
"""τ: the size up to which an activation counts as weak."""

NEAR = 0.2
"""A value within this share of a threshold counts toward that threshold's gradient."""


def residuals(
    parts: Float[Tensor, "row prefix unit"],
    x: Float[Tensor, "row unit"],
    offset: Float[Tensor, "fit unit"],
    weight: Float[Tensor, "row 1"],
) -> tuple[Float[Tensor, "row unit"], Float[Tensor, "row prefix unit"], Float[Tensor, "fit unit"]]:
    """From what the latents that each prefix adds decode to: w r for the whole dictionary, the
    gradient for each of those parts, and that for the offset. `parts` is overwritten."""
    first, prefixes = parts[:, 0], parts.shape[1]
    first.sub_(x).unflatten(0, (len(offset), -1)).add_(offset.to(parts.dtype)[:, None])
    for later in range(1, prefixes):
        parts[:, later] += parts[:, later - 1]
    whole = parts.mul_(weight.to(parts.dtype)[..., None])[:, -1]
    if prefixes > 1:
        whole = whole.clone()
        parts /= prefixes
        for earlier in reversed(range(prefixes - 1)):
            parts[:, earlier] += parts[:, earlier + 1]
    return whole, parts, first.unflatten(0, (len(offset), -1)).sum(1).float()


def threshold_slopes(pre: Tensor, threshold: Tensor, dz: Tensor, penalty: Tensor | float) -> Tensor:
    """What each value adds to the gradient of its threshold's logarithm, up to a constant factor.
    `dz` is the squared error's gradient for the latent."""
    near = (pre - threshold).abs() < NEAR * threshold
    return torch.where(near, -(threshold * dz + penalty**2 / 2), 0)
