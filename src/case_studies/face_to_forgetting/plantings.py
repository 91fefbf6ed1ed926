"""Known changes to a real network's tokens. They are made in a sparse autoencoder of their own, and
not in the dictionary that then measures them."""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

import crosscoders
from case_studies.face_to_forgetting.measures import separation

Tokens = Float[Tensor, "image position width"]
PLANTINGS = ("fading", "turning", "crowding", "noise", "scrambling")
SHARE, DEGREES, LEFT, CROWDED_AXES = 0.5, 85.0, 0.1, 4


def planted(
    name: str,
    tokens: Tokens,
    coder: crosscoders.Crosscoder,
    fitted: Float[Tensor, "fitted position width"],
    labels: Tensor,
    seed: int,
) -> Tokens:
    """`tokens` with one change. Fading and turning befall the half of the latents that best part
    the two classes of `fitted`, the tokens that `coder` was trained on. Crowding presses all into a
    few axes. A seed gives the same change to any tokens."""
    random, rows = torch.Generator().manual_seed(seed), fitted.flatten(0, 1)
    if name == "scrambling":
        return tokens[torch.randperm(len(tokens), generator=random)]
    if name == "noise":
        return tokens + 0.1 * rows.std(0).median() * torch.randn(tokens.shape, generator=random)
    if name == "crowding":
        axes, mean = torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -CROWDED_AXES:], rows.mean(0)
        return mean + (tokens - mean) @ axes @ axes.T
    old, known = coder.directions[:, 0], coder.encode(rows[:, None])
    order = separation(known.view(*fitted.shape[:2], -1).mean(1), labels, old).argsort(
        descending=True
    )
    victims, new = order[: math.ceil(SHARE * len(order))], old.clone()
    lengths = old.norm(dim=1, keepdim=True)
    if name == "fading":
        new[victims] *= LEFT
    else:
        angle, away = math.radians(DEGREES), normalize(torch.randn(old.shape, generator=random))
        new[victims] = (math.cos(angle) * old + math.sin(angle) * lengths * away)[victims]
    latents = coder.encode(tokens.flatten(0, 1)[:, None]) - known.mean(0)
    return tokens + (latents @ (new - old)).view_as(tokens)


def whitened(rows: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
    """The same features, spread more evenly over the axes, which gives them more capacity."""
    variances, axes = torch.linalg.eigh(rows.T.cov())
    return rows @ axes * variances.clamp_min(1e-3 * variances[-1]) ** -0.25


def blurred(
    rows: Float[Tensor, "row width"], random: torch.Generator
) -> Float[Tensor, "row width"]:
    """The rows rigidly turned, with a little noise. Two such copies differ in nothing that
    counts."""
    turn = torch.linalg.qr(torch.randn(rows.shape[1], rows.shape[1], generator=random)).Q
    return rows @ turn + 0.1 * rows.std(0).median() * torch.randn(rows.shape, generator=random)
