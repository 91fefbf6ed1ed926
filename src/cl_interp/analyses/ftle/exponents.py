"""`FTLE(x) = log σ_max(∂h/∂x)`, by Lanczos iteration on `J Jᵀ`, for a batch of images at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.autograd import grad
from torch.nn.functional import normalize

from cl_interp.analyses.differentiation import differentiating, not_differentiable
from cl_interp.errors import InputError, require_positive

_TINY = 1e-30


@dataclass(frozen=True)
class Exponents:
    """One exponent for each image. It is −inf where the network ignores the image altogether."""

    values: Float[Tensor, " image"]
    converged: Bool[Tensor, " image"]
    steps: Int[Tensor, " image"]
    """How many pairs of Jacobian products the image's batch took."""


def ftle(
    function: Callable[[Tensor], Tensor],
    inputs: Tensor,
    *,
    tolerance: float = 0.01,
    max_steps: int = 64,
    batch_size: int = 32,
    depth: int = 1,
) -> Exponents:
    """The exponent of `function` at each input, divided by `depth`.

    `function` is a module, which is run in evaluation mode, or any function that treats each image
    alone. An image has converged once σ² is within `tolerance` of an eigenvalue of `J Jᵀ`.
    """
    require_positive(tolerance=tolerance, max_steps=max_steps, batch_size=batch_size, depth=depth)
    parts = []
    with differentiating(function):
        for batch in inputs.split(batch_size):
            top = _lanczos(_Jacobian(function, batch), tolerance, max_steps)
            values = top.eigenvalues.log().float() / (2 * depth)
            parts.append((values, top.converged, torch.full_like(values, top.steps).long()))
    return Exponents(*map(torch.cat, zip(*parts, strict=True)))


def differentiable_ftle(
    function: Callable[[Tensor], Tensor],
    inputs: Tensor,
    *,
    tolerance: float = 0.01,
    max_steps: int = 64,
) -> Float[Tensor, " image"]:
    """The exponents of one batch, with a gradient for the weights of `function`, for use in a loss.

    At the leading singular vector `u`, `‖Jᵀu‖` has the gradient of σ_max, so the iteration that
    finds `u` is not differentiated. An ignored image gets a large negative value, with no gradient.
    """
    require_positive(tolerance=tolerance, max_steps=max_steps)
    with differentiating(function):
        jacobian = _Jacobian(function, inputs)
        backward = jacobian.vjp(_lanczos(jacobian, tolerance, max_steps).vectors, create_graph=True)
        return (backward.flatten(1).square().sum(1) + _TINY).log() / 2


class _Jacobian:
    """Products with each image's Jacobian, all from one forward pass.

    `Jᵀu` is linear in `u`, so differentiating it again gives `Jv`. Unlike forward mode, this does
    not run the network anew for each product.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
        if not inputs.is_floating_point() or not len(inputs):
            raise InputError("FTLE needs at least one input, and inputs that are real numbers.")
        self.inputs = inputs.detach().requires_grad_()
        self.outputs = function(self.inputs.clone()).reshape(len(inputs), -1)
        if not self.outputs.requires_grad:
            raise InputError(
                "FTLE needs a gradient, but the model's output has none. Take `torch.no_grad()` "
                "and `detach()` out of its forward."
            )
        noise = torch.Generator().manual_seed(0)
        self.start = torch.randn(self.outputs.shape[1], generator=noise).to(self.outputs)
        self._first = torch.zeros_like(self.outputs)
        self._first[0] = self.start
        self._backward = self.vjp(self._first.requires_grad_(), create_graph=True)
        if (self._backward[1:].abs() > 0).any():
            raise InputError(
                "The images of a batch affect each other, as under BatchNorm in training mode. "
                "Pass the module itself, or call its `eval()` first."
            )

    def vjp(self, u: Tensor, create_graph: bool = False) -> Tensor:
        """`Jᵀu`."""
        return grad(self.outputs, self.inputs, u, retain_graph=True, create_graph=create_graph)[0]

    def jvp(self, v: Tensor) -> Tensor:
        """`Jv`."""
        return grad(self._backward, self._first, v, retain_graph=True)[0]


@dataclass(frozen=True)
class _Top:
    eigenvalues: Tensor
    vectors: Tensor
    converged: Tensor
    steps: int


def _lanczos(jacobian: _Jacobian, tolerance: float, max_steps: int) -> _Top:
    """The leading eigenpair of each image's `J Jᵀ`. Its own sums are in float64."""
    images, width = jacobian.outputs.shape
    basis = normalize(jacobian.start.double(), dim=0).expand(images, 1, width)
    # Projections are small, and a CPU finds their eigenvalues sooner than a GPU.
    projected = torch.zeros(images, max_steps, max_steps, dtype=torch.float64)
    for step in range(1, max_steps + 1):
        backward = jacobian.vjp(basis[:, -1].to(jacobian.outputs))
        # Rescaling between the two products keeps σ² from overflowing or vanishing.
        scale = backward.reshape(images, -1).abs().amax(1, keepdim=True).clamp(min=_TINY)
        forward = jacobian.jvp((backward.reshape(images, -1) / scale).view_as(backward))
        new = (forward.double() * scale)[:, None]
        if not new.isfinite().all():
            raise InputError("The model's Jacobian is not finite at some image, so it has no FTLE.")
        projected[:, step - 1, :step] = (overlaps := new @ basis.mT)[:, 0]
        if step == 1:
            _require_adjoint(overlaps.sum(), backward.double().square().sum())
        new = new - overlaps @ basis
        new = new - new @ basis.mT @ basis
        values, vectors = torch.linalg.eigh(projected[:, :step, :step])
        top, weights = values[:, -1].clamp(min=0).to(new), vectors[:, :, -1].to(new)
        left = new.norm(dim=2)[:, 0]
        converged = left * weights[:, -1].abs() <= tolerance * top
        # A start that happens to lie near a lesser eigenvector passes at first, so go on a little.
        if step in (max_steps, width) or (step >= 4 and converged.all()):
            break
        new = new * (left > 1e-12 * top)[:, None, None]
        basis = torch.cat([basis, normalize(new, dim=2, eps=1e-300)], dim=1)
    return _Top(top, (weights[:, None] @ basis)[:, 0].to(jacobian.outputs), converged, step)


def _require_adjoint(there_and_back: Tensor, there: Tensor) -> None:
    """`u·J Jᵀu = ‖Jᵀu‖²`, unless torch silently left out a branch with no second derivative."""
    if (there_and_back - there).abs() > 0.02 * there + _TINY:
        raise not_differentiable("a custom backward pass cannot itself be differentiated")
