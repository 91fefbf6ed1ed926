"""Ridge regression whose penalty is chosen by generalised cross-validation."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

_PENALTIES = torch.logspace(-11, 3, 29, dtype=torch.float64)
"""The penalties tried, as shares of the largest variance."""


@dataclass(frozen=True)
class Affine:
    """The map `x @ weight + bias`."""

    weight: Float[Tensor, "input output"]
    bias: Float[Tensor, " output"]

    def __call__(self, x: Float[Tensor, "*row input"]) -> Float[Tensor, "*row output"]:
        """The map's value on each row."""
        return x @ self.weight + self.bias


@dataclass(frozen=True)
class RidgeFit:
    """A regression, with an estimate of its mean squared error on new rows."""

    predict: Affine
    error: float


class RidgeRegression:
    """Regressions of any targets on one set of rows, which is decomposed once."""

    def __init__(self, rows: Float[Tensor, "row input"]) -> None:
        self._mean = rows.double().mean(0)
        self._centred = x = rows.double() - self._mean
        wide = x.shape[1] > len(x)
        variances, axes = torch.linalg.eigh(x @ x.T if wide else x.T @ x)
        real = variances > 1e-13 * variances[-1]
        self._variances, axes = variances[real], axes[:, real]
        self._axes = x.T @ axes / self._variances.sqrt() if wide else axes
        self._penalties = variances[-1].clamp_min(1e-200) * _PENALTIES.to(x)[:, None]

    def fit(self, targets: Float[Tensor, "row output"], each: bool = False) -> RidgeFit:
        """The regression with the best penalty: one for `each` target, or one for them all."""
        moments, squares = self._moments(targets)
        gains = 1 / (self._variances + self._penalties)
        residuals = squares - (2 * gains - self._variances * gains**2) @ moments.square()
        freedom = len(targets) - 1 - (self._variances * gains).sum(1, keepdim=True)
        errors = len(targets) * residuals.clamp_min(0) / freedom**2
        # With no freedom left the fit is exact, and says nothing of new rows.
        errors = errors.masked_fill(
            (freedom < 0.5) & (self._penalties < self._penalties[-1]), 1e300
        )
        best = (errors if each else errors.sum(1, keepdim=True).expand_as(errors)).argmin(0)
        error = float(errors.gather(0, best[None]).sum())
        return RidgeFit(self._affine(gains[best].T * moments, targets), error)

    def least_squares(self, targets: Float[Tensor, "row output"]) -> Affine:
        """The regression with next to no penalty."""
        gains = 1 / (self._variances + self._penalties[0])
        return self._affine(gains[:, None] * self._moments(targets)[0], targets)

    def _moments(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        y = targets.double() - targets.double().mean(0)
        return self._axes.T @ (self._centred.T @ y), y.square().sum(0)

    def _affine(self, coordinates: Tensor, targets: Tensor) -> Affine:
        weight = self._axes @ coordinates
        bias = targets.double().mean(0) - self._mean @ weight
        return Affine(weight.to(targets), bias.to(targets))


def predict_earlier(
    later: Float[Tensor, "row width"], earlier: Float[Tensor, "row width"], optimistic: bool = False
) -> Affine:
    """The best affine prediction of one checkpoint's activations from another's.

    The penalty pulls it towards the identity or towards zero, whichever predicts better. An
    `optimistic` one has no penalty: on its own rows it does better than any map does on new ones.
    """
    ridge = RidgeRegression(later)
    if optimistic:
        return ridge.least_squares(earlier)
    plain, change = ridge.fit(earlier), ridge.fit(earlier - later)
    if plain.error < change.error:
        return plain.predict
    identity = torch.eye(later.shape[1]).to(later)
    return Affine(change.predict.weight + identity, change.predict.bias)
