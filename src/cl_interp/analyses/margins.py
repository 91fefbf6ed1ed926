"""How far each image is from being misclassified."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def margins(
    logits: Float[Tensor, "image output"],
    targets: Int[Tensor, " image"],
    choices: Int[Tensor, " choice"] | None = None,
) -> Float[Tensor, " image"]:
    """The right logit minus the strongest wrong one among `choices`; NaN if there is no other."""
    targets = targets.to(logits.device)[:, None]
    wrong = logits.scatter(1, targets, -torch.inf)
    strongest = (wrong if choices is None else wrong[:, choices.to(logits.device)]).amax(1)
    return (logits.gather(1, targets)[:, 0] - strongest).where(strongest.isfinite(), torch.nan)
