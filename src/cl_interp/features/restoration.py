"""The causal test of blame: give features their old directions back, and see what returns."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def restored(
    activations: Float[Tensor, "image position width"],
    latents: Float[Tensor, "image position feature"],
    now: Float[Tensor, "feature width"],
    then: Float[Tensor, "feature width"],
    chosen: Int[Tensor, " chosen"],
) -> Float[Tensor, "image position width"]:
    """The activations with the chosen features written along `then` in place of `now`."""
    return activations + latents[..., chosen] @ (then - now)[chosen]


def rankings(
    blame: Float[Tensor, " feature"], variance: Float[Tensor, " feature"], draws: int, seed: int
) -> list[tuple[str, Int[Tensor, " ranked"]]]:
    """The order of blame, and its two controls: most variance first, and random live features."""
    random, live = torch.Generator().manual_seed(seed), variance.nonzero()[:, 0]
    return [
        ("blame", blame.argsort(descending=True, stable=True)),
        ("variance", variance.argsort(descending=True, stable=True)),
        *(("random", live[torch.randperm(len(live), generator=random)]) for _ in range(draws)),
    ]
