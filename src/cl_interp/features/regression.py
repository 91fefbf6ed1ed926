"""Ridge regression whose penalty is chosen by generalised cross-validation."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

_PENALTIES = torch.logspace(-11, 3, 29, dtype=torch.float64)
"""The penalties tried, as shares of the largest variance."""
MOST_AXES = 4096
"""Inputs wider than this are fitted on this many rows: a fit takes the cube of the lesser size."""


@dataclass(frozen=True)
class Affine:
    """The map `x @ weight + bias`."""

    left: Float[Tensor, "input rank"]
    bias: Float[Tensor, " output"]
    right: Float[Tensor, "rank output"] | None = None
    """A second factor of the weight, where two take less room than their product."""
    diagonal: Float[Tensor, " output"] | None = None
    """A further term of a square weight."""

    @property
    def weight(self) -> Float[Tensor, "input output"]:
        """The whole matrix."""
        product = self.left if self.right is None else self.left @ self.right
        return product if self.diagonal is None else product + self.diagonal.diag()

    def __call__(self, x: Float[Tensor, "*row input"]) -> Float[Tensor, "*row output"]:
        """The map's value on each row."""
        y = x @ self.left if self.right is None else x @ self.left @ self.right
        return y + self.bias if self.diagonal is None else y + self.bias + x * self.diagonal


@dataclass(frozen=True)
class RidgeFit:
    """A regression, with an estimate of its mean squared error on new rows."""

    predict: Affine
    error: float


class RidgeRegression:
    """Regressions of any targets on one set of rows, which is decomposed once."""

    def __init__(self, rows: Float[Tensor, "row input"]) -> None:
        self._rows: slice | Tensor = slice(None)
        if min(rows.shape) > MOST_AXES:
            self._rows = torch.linspace(0, len(rows) - 1, MOST_AXES, device=rows.device).long()
        rows = rows[self._rows]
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
        moments, squares = self._moments(targets := targets[self._rows])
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
        gains, targets = 1 / (self._variances + self._penalties[0]), targets[self._rows]
        return self._affine(gains[:, None] * self._moments(targets)[0], targets)

    def _moments(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        y = targets.double() - targets.double().mean(0)
        return torch.linalg.multi_dot([self._axes.T, self._centred.T, y]), y.square().sum(0)

    def _affine(self, coordinates: Tensor, targets: Tensor) -> Affine:
        bias = (targets.double().mean(0) - self._mean @ self._axes @ coordinates).to(targets)
        if min(len(self._axes), targets.shape[1]) > MOST_AXES:
            return Affine(self._axes.to(targets), bias, coordinates.to(targets))
        return Affine((self._axes @ coordinates).to(targets), bias)


def predict_earlier(
    later: Float[Tensor, "row width"], earlier: Float[Tensor, "row width"], optimistic: bool = False
) -> Affine:
    """The best affine prediction of one checkpoint's activations from another's.

    The penalty pulls it towards zero, or towards the identity on the units that `earlier` uses,
    whichever predicts better. An
    `optimistic` one has no penalty: on its own rows it does better than any map does on new ones.
    """
    ridge = RidgeRegression(later)
    if optimistic:
        return ridge.least_squares(earlier)
    used = earlier.any(0).to(later)
    plain, change = ridge.fit(earlier), ridge.fit(earlier - later * used)
    return plain.predict if plain.error < change.error else replace(change.predict, diagonal=used)
