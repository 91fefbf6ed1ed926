"""Logistic regression, by L-BFGS with a Kronecker approximation of the Hessian as its metric."""

import warnings
from collections import deque
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.errors import InputError, require_positive
from cl_interp.models.readouts import Head

NEVER = -1e9
"""The bias of an output that has no training image."""
_MAX_STEPS = 2000
_NEW_METRIC = (0, 4, 16, 64, 256, 1024)
"""The steps at which the Hessian is approximated anew."""


@torch.no_grad()
def fit_probe(
    features: Float[Tensor, "image width"],
    targets: Int[Tensor, " image"],
    outputs: int | None = None,
    *,
    c: float = 100.0,
    tolerance: float = 3e-6,
) -> Head:
    """Minimise the objective of scikit-learn's `LogisticRegression(C=c)`, until a step would
    lower it by less than `tolerance` of it. The head has `outputs` rows, by default up to the last
    target."""
    require_positive(c=c, tolerance=tolerance)
    if not len(features) or not features.sum().isfinite():
        raise InputError("A probe needs at least one image, and features that are all finite.")
    classes, places = targets.to(features.device).unique(return_inverse=True)
    x = torch.nn.functional.pad(features.to(torch.result_type(features, torch.ones(1))), (0, 1))
    centre = x.mean(0)
    x -= centre
    x[:, -1] = unit = max(1.0, float(x.norm()) / x.numel() ** 0.5)
    # With two classes scikit-learn penalises the difference of the rows, which is twice as much.
    ridge = (2 if len(classes) == 2 else 1) / (c * len(x))
    if len(x) < features.shape[1]:  # the weights lie in the span of the images
        basis, coordinates = torch.linalg.qr(x[:, :-1].T)
        x = torch.cat([coordinates.T, x[:, -1:]], 1)
        rows = _minimise(x, places, len(classes), ridge, tolerance)
        rows = torch.cat([rows[:, :-1] @ basis.T, rows[:, -1:]], 1)
    else:
        rows = _minimise(x, places, len(classes), ridge, tolerance)
    weight = x.new_zeros(outputs or int(classes[-1]) + 1, features.shape[1])
    bias = x.new_full((len(weight),), NEVER)
    weight[classes], bias[classes] = rows[:, :-1], unit * rows[:, -1] - rows @ centre
    return Head(weight, bias)


def fit_standardised_probe(
    features: Float[Tensor, "image width"],
    targets: Int[Tensor, " image"],
    outputs: int | None = None,
    c: float = 100.0,
) -> Head:
    """A probe whose `c` is that for features of unit variance, so their scale does not matter."""
    # The median, which one huge row cannot move.
    scale = float((features - features.median(0).values).square().mean(1).median()) ** 0.5 or 1.0
    head = fit_probe(features / scale, targets, outputs, c=c)
    return Head(head.weight / scale, head.bias)


def _minimise(x: Tensor, places: Tensor, classes: int, ridge: float, tolerance: float) -> Tensor:
    """The weights of least mean cross-entropy plus ridge. The last column, the bias, is free."""
    penalties = x.new_full((x.shape[1],), ridge)
    penalties[-1] = 0

    def objective(weights: Tensor) -> tuple[float, Tensor]:
        log_p = (weights @ x.T).log_softmax(0)
        loss = (penalties * weights.square()).sum() / 2 - log_p.gather(0, places[None]).mean()
        return float(loss), log_p.clamp_(min=-40).exp_()  # no subnormal numbers, which are slow

    weights = x.new_zeros(classes, x.shape[1])
    if classes == 1:
        return weights
    (loss, p), minus_ones = objective(weights), x.new_full((1, len(x)), -1)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=10)
    move = before = weights
    for step in range(_MAX_STEPS):
        if step in _NEW_METRIC:
            solve = _inverse_hessian(x, p, ridge)
        gradient = p.scatter_add_(0, places[None], minus_ones) @ x / len(x) + penalties * weights
        if (curvature := _dot(move, change := gradient - before)) > 0:
            history.append((move, change, curvature))
        move, before = -_quasi_newton(gradient, history, solve), gradient
        # Armijo backtracking, which ends the fit once the predicted decrease is negligible.
        while (decrease := -float(_dot(gradient, move))) > tolerance * loss:
            trial, p = objective(weights + move)
            if trial <= loss - 1e-4 * decrease:
                break
            move = move / 2
        else:
            return weights
        weights, loss = weights + move, trial
    warnings.warn(f"A probe had not converged after {_MAX_STEPS} steps.", stacklevel=2)
    return weights


def _inverse_hessian(x: Tensor, p: Tensor, ridge: float) -> Callable[[Tensor], Tensor]:
    """Divide by `A ⊗ B`: A is the softmax's mean curvature, and B the second moment of the images
    that bear it, with the ridge. Both come from images drawn in proportion to their curvature."""
    curvature = (p * (1 - p)).sum(0).double() + 1e-30
    draws = 16 * max(x.shape[1], len(p))
    marks = (torch.arange(draws, device=x.device) + 0.5) / draws * curvature.sum()
    rows, counts = torch.searchsorted(curvature.cumsum(0), marks).unique(return_counts=True)
    shares, h, q = counts / draws, x[rows], p[:, rows].double()
    weighted = q * shares / curvature[rows] * curvature.mean()
    a, left = torch.linalg.eigh(weighted.sum(1).diag() - weighted @ q.T)
    # The floors keep rounding from being magnified along directions that have no curvature.
    a = a.clamp(min=1e-2 * a[-1].abs() + 1e-30)
    b = (h.T * shares.to(h) @ h).double()
    b.diagonal().mul_(1 + len(b) * torch.finfo(h.dtype).eps).add_(ridge / a.mean())
    factor, failed = torch.linalg.cholesky_ex(b)
    if failed:  # One huge row has rounded the others away.
        b.diagonal().mul_(1 + len(b) * len(h) * torch.finfo(h.dtype).eps)
        factor = torch.linalg.cholesky(b)
    over_a, over_b = (left / a @ left.T).to(x), factor.cholesky_inverse().to(x)
    return lambda g: over_a @ g @ over_b


def _quasi_newton(
    gradient: Tensor,
    history: deque[tuple[Tensor, Tensor, Tensor]],
    solve: Callable[[Tensor], Tensor],
) -> Tensor:
    """The two-loop recursion of L-BFGS. It never waits for the device."""
    direction, factors = gradient.clone(), []
    for move, change, curvature in reversed(history):
        factors.append(_dot(move, direction) / curvature)
        direction.addcmul_(change, factors[-1], value=-1)
    direction = solve(direction)
    if history:
        _, change, curvature = history[-1]
        direction *= curvature / _dot(change, solve(change))
    for move, change, curvature in history:
        direction.addcmul_(move, factors.pop() - _dot(change, direction) / curvature)
    return direction


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return first.view(-1) @ second.view(-1)
