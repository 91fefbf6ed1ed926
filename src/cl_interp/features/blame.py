"""Blame: each feature's part in the fall of the margin, by gradient × activation."""

from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from cl_interp.metrics import Metric

SHOWN = 10
"""How many of the most blamed features the report shows, and restores one at a time."""


def margin_gradients(
    metric: Metric,
    readout: Callable[[Tensor], Tensor],
    activations: Float[Tensor, "image position width"],
    targets: Int[Tensor, " image"],
    *choices: Int[Tensor, " _"],
) -> list[Float[Tensor, "image position width"]]:
    """The gradient of each image's margin, for each set of choices."""
    with torch.enable_grad():
        h = activations.detach().requires_grad_()
        logits = readout(h)
        gradients: dict[tuple[int, ...], Tensor] = {}
        for among in choices:
            if (key := tuple(among.tolist())) not in gradients:
                total = metric.margin(logits, targets, among).sum()
                gradients[key] = torch.autograd.grad(total, h, retain_graph=True)[0]
    return [gradients[tuple(among.tolist())] for among in choices]


def likelihood_gradients(
    readouts: Mapping[int, Callable[[Tensor], Tensor]],
    activations: Mapping[int, Tensor],
    targets: Int[Tensor, " image"],
) -> dict[int, Float[Tensor, "image position width"]]:
    """At each checkpoint, the gradient of one margin that all share: the right token's logit minus
    the mean logit, weighted by the first and last checkpoints' mean probabilities.

    By the trapezoid rule, its fall is that of the log-likelihood. The log-likelihood's own gradient
    would not do: it is zero on average along every feature of a model that is well fitted.
    """
    with torch.enable_grad():
        h = {s: activations[s].detach().requires_grad_() for s in readouts}
        logits = {s: readout(h[s]) for s, readout in readouts.items()}
    outputs = max(x.shape[1] for x in logits.values())
    ends = (logits[end(logits)].detach().softmax(1) for end in (min, max))
    first, last = (x if x.shape[1] == outputs else pad(x, (0, outputs - x.shape[1])) for x in ends)
    weights = first.add_(last).mul_(-0.5)
    weights[torch.arange(len(targets)), targets] += 1
    return {s: torch.autograd.grad(x, h[s], weights[:, : x.shape[1]])[0] for s, x in logits.items()}


def contrast_gradients(
    readout: Callable[[Tensor], Tensor],
    activations: Float[Tensor, "image position width"],
    targets: Int[Tensor, " image"],
    choices: Int[Tensor, " choice"],
) -> Float[Tensor, "image position width"]:
    """The gradient of the right class's logit minus the mean logit of `choices`. Unlike a margin's,
    it does not jump when another class becomes the strongest."""
    with torch.enable_grad():
        h = activations.detach().requires_grad_()
        logits = readout(h)
        contrast = logits.gather(1, targets[:, None])[:, 0] - logits[:, choices].mean(1)
        return torch.autograd.grad(contrast.sum(), h)[0]


def support(
    latents: Float[Tensor, "image position feature"],
    directions: Float[Tensor, "feature width"],
    gradient: Float[Tensor, "image position width"],
) -> Float[Tensor, "image feature"]:
    """z_i g·φ_i: each feature's part of each image's margin, to first order."""
    return (latents * (gradient @ directions.T)).sum(1)


def class_readouts(
    weight: Float[Tensor, "output width"], choices: Int[Tensor, " choice"]
) -> Float[Tensor, "choice width"]:
    """Each class's row of a linear head, minus the mean row of its competitors."""
    rows = weight[choices]
    return rows - (rows.sum(0) - rows) / max(len(choices) - 1, 1)
