"""Which old images and classes the next task puts at risk, before any training on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from cl_interp.analyses.ntk.growth import grown_kernel
from cl_interp.analyses.ntk.settings import LOSSES
from cl_interp.errors import InputError, require_one_of
from cl_interp.metrics import margin
from cl_interp.models.model import Model
from cl_interp.models.running import evaluating


@dataclass(frozen=True)
class Risk:
    """Each old image's margin as it is, and as the forecast has it after the next task."""

    targets: Int[Tensor, " image"]
    drift: Float[Tensor, "image output"]
    margin: Float[Tensor, " image"]
    margin_forecast: Float[Tensor, " image"]

    def by_class(self) -> pd.DataFrame:
        """Each old class's accuracy now and as forecast, the largest fall first."""
        right = {"accuracy": self.margin >= 0, "forecast": self.margin_forecast >= 0}
        table = pd.DataFrame({name: x.cpu().numpy() for name, x in right.items()})
        table = table.groupby(self.targets.cpu().numpy()).mean().rename_axis("target")
        return table.eval("fall = accuracy - forecast").sort_values("fall", ascending=False)


def at_risk(
    model: nn.Module,
    old: tuple[Tensor, Tensor],
    new: tuple[Tensor, Tensor],
    *,
    parameters: Sequence[str] = ("*",),
    loss: str = "cross-entropy",
    ridge: float | None = None,
) -> Risk:
    """Forecast what training `parameters` on `new` does to `old`; each is inputs and targets.

    All classes share one head, which is grown if it has too few outputs. Put replayed images in
    `new`. The model is left as it was.
    """
    require_one_of("loss", loss, LOSSES)
    if any(not 0 < len(inputs) == len(targets) for inputs, targets in (old, new)):
        raise InputError("`old` and `new` each need at least one input, and a target for each.")
    with evaluating(model):
        network = Model(model, torch.cat([old[0][:4], new[0][:4]]))
        old_targets, new_targets = old[1].to(network.device), new[1].to(network.device)
        known, choices = old_targets.unique(), torch.cat([old_targets, new_targets]).unique()
        kernel = grown_kernel(network, int(choices[-1]) + 1, parameters)
        f_old, f_new = kernel.outputs(old[0]), kernel.outputs(new[0])
        trained = torch.zeros_like(f_new).bool().index_fill(1, choices, True)
        gap = None if loss == "squared" else typical_gap(f_old, old_targets, known)
        residuals = f_new - regression_targets(f_new, new_targets, trained, gap)
        drift = kernel.forecast(old[0], new[0], residuals, ridge, trained)
    before, after = margin(f_old, old_targets, known), margin(f_old + drift, old_targets, choices)
    return Risk(old_targets, drift, before, after)


def typical_gap(
    logits: Float[Tensor, "image output"],
    targets: Int[Tensor, " image"],
    choices: Int[Tensor, " choice"],
) -> float:
    """How far the right logit lies above the mean of the other choices; at least 1."""
    right = logits.gather(1, targets[:, None])[:, 0]
    others = (logits[:, choices].sum(1) - right) / max(len(choices) - 1, 1)
    return max(1.0, float((right - others).mean()))


def regression_targets(
    outputs: Float[Tensor, "image output"],
    targets: Int[Tensor, " image"],
    trained: Bool[Tensor, "image output"],
    gap: float | None,
) -> Float[Tensor, "image output"]:
    """`y_B`: one-hot rows for squared loss, which has no `gap`. Cross-entropy has no finite goal,
    so we aim the right logit `gap` above the others, and leave each image's mean logit alone."""
    hot = torch.zeros_like(outputs).scatter(1, targets[:, None], 1)
    if gap is None:
        return hot
    level = ((outputs - gap * hot) * trained).sum(1, keepdim=True) / trained.sum(1, keepdim=True)
    return gap * hot + level
