"""The tangent kernel `K = J Jᵀ` of any of a network's parameters, used without being built."""

import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.func import functional_call, jvp, vjp

from cl_interp.analyses.differentiation import differentiating
from cl_interp.analyses.moments import rank
from cl_interp.analyses.ntk.drift import RELATIVE_RIDGE, Modes
from cl_interp.errors import InputError, require_positive, suggest
from cl_interp.models.outputs import logits_of

Weights = dict[str, Tensor]
_MAX_STEPS = 500
_UNFINISHED = f"The forecast had not converged after {_MAX_STEPS} steps. Raise `ridge`."
_RANDOM_VECTORS = 8


class NetworkKernel:
    """The kernel of `model`, in evaluation mode, for the parameters that match any of the patterns.

    Images pass `batch_size` at a time, so memory is that of one batch and two copies of the
    parameters. `trained` marks, for each new image, the outputs that its loss covers.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[str] = ("*",),
        batch_size: int = 64,
        tolerance: float = 0.01,
    ) -> None:
        require_positive(batch_size=batch_size, tolerance=tolerance)
        self.model, self.batch_size, self.tolerance = model, batch_size, tolerance
        self.weights = {name: x.detach() for name, x in matching(model, parameters).items()}

    def outputs(self, inputs: Tensor) -> Float[Tensor, "image output"]:
        """The model's own outputs."""
        with differentiating(self.model), torch.no_grad():
            return torch.cat([self._run(x, self.weights) for x in inputs.split(self.batch_size)])

    def pull(self, inputs: Tensor, vector: Float[Tensor, "image output"]) -> Weights:
        """`Jᵀv`: the vector-Jacobian product (VJP)."""
        total: Weights = {}
        batches = zip(inputs.split(self.batch_size), vector.split(self.batch_size), strict=True)
        with differentiating(self.model), torch.no_grad():
            for x, v in batches:
                outputs, backward = vjp(partial(self._run, x), self.weights)[:2]
                (part,) = backward(v.to(outputs), retain_graph=False)
                total = {name: total[name] + part[name] for name in part} if total else part
        return total

    def push(self, inputs: Tensor, step: Weights) -> Float[Tensor, "image output"]:
        """`Jδ`, the JVP: the first-order change in the outputs when the parameters take this
        step."""
        with differentiating(self.model), torch.no_grad():
            batches = (partial(self._run, x) for x in inputs.split(self.batch_size))
            return torch.cat([jvp(run, (self.weights,), (step,))[1] for run in batches])

    def forecast(
        self,
        old: Tensor,
        new: Tensor,
        residuals: Float[Tensor, "new output"],
        ridge: float | None = None,
        trained: Bool[Tensor, "new output"] | None = None,
    ) -> Float[Tensor, "old output"]:
        """`Δf_A = −K_AB (K_BB + λI)⁻¹ (f_B − y_B)`, where `residuals` is `f_B − y_B`."""
        require_positive(ridge=ridge)
        mask = torch.ones_like(residuals) if trained is None else trained.to(residuals)
        if ridge is None:
            gradients = (x for signs in _signs(mask) for x in self.pull(new, signs).values())
            trace = sum(float(x.square().sum()) for x in gradients) / _RANDOM_VECTORS
            ridge = RELATIVE_RIDGE * trace / float(mask.sum()) or 1.0
        return self.push(old, self.pull(new, -self._solve(new, mask * residuals, ridge, mask)))

    def coupling(
        self, old: Tensor, new: Tensor, trained: Bool[Tensor, "new output"] | None = None
    ) -> Float[Tensor, "old output"]:
        """The squared norm of each row of `K_AB`, estimated from eight random vectors. Their sum is
        `‖K_AB‖_F²`."""
        mask = torch.ones_like(self.outputs(new)) if trained is None else trained.float()
        return (
            torch.stack([self.push(old, self.pull(new, z)) for z in _signs(mask)]).square().mean(0)
        )

    def modes(self, old: Tensor, count: int, outputs: Sequence[int] | None = None) -> Modes:
        """Up to `count` leading eigenvectors of `K_AA`, on these outputs or all."""
        require_positive(count=count)
        zeros = torch.zeros_like(self.outputs(old))
        columns = list(range(zeros.shape[1]) if outputs is None else outputs)
        size = len(old) * len(columns)

        def times(vector: np.ndarray) -> np.ndarray:
            full = zeros.clone()
            full[:, columns] = torch.tensor(vector).view(len(old), -1).to(zeros)
            return self.push(old, self.pull(old, full))[:, columns].flatten().double().cpu().numpy()

        start = times(np.random.default_rng(0).normal(size=size))
        if not start.any():
            return Modes(zeros.new_zeros(0), zeros.new_zeros(0, len(old), len(columns)))
        if size <= 2 * count + 1:
            found = np.linalg.eigh(np.stack([times(unit) for unit in np.eye(size)]))
        else:
            operator = LinearOperator((size, size), times, dtype=np.float64)
            found = eigsh(operator, count, which="LA", v0=start, tol=self.tolerance)
        values, vectors = (torch.from_numpy(x).flip(-1).to(zeros) for x in found)
        count = min(count, rank(values))
        return Modes(values[:count], vectors.T[:count].reshape(count, len(old), len(columns)))

    def _run(self, inputs: Tensor, weights: Weights) -> Tensor:
        device = next(iter(weights.values())).device
        return logits_of(functional_call(self.model, weights, (inputs.to(device, copy=True),)))

    def _solve(self, inputs: Tensor, target: Tensor, ridge: float, mask: Tensor) -> Tensor:
        """`(K + λI)⁻¹ target` by conjugate gradients, until `tolerance` of the target is left.

        Rounding would bring the kernel's few huge eigenvalues back again and again, so each
        residual is kept orthogonal to the earlier ones.
        """
        residual = direction = target.double()
        solution, earlier = torch.zeros_like(residual), residual.new_zeros(0, residual.numel())
        goal = self.tolerance * (size := residual.norm())
        while not size <= goal:
            if not size.isfinite():
                raise InputError("The residuals or the model's Jacobian are not finite.")
            if len(earlier) == _MAX_STEPS:
                warnings.warn(_UNFINISHED, stacklevel=3)
                break
            earlier = torch.cat([earlier, residual.reshape(1, -1) / size])
            product = (
                self.push(inputs, self.pull(inputs, direction)).to(mask) * mask + ridge * direction
            )
            length = size**2 / (direction * product).sum()
            solution, residual = solution + length * direction, residual - length * product
            residual = residual - (earlier @ residual.flatten() @ earlier).view_as(residual)
            before, size = size, residual.norm()
            direction = residual + (size / before) ** 2 * direction
        return solution


def matching(model: nn.Module, patterns: Sequence[str]) -> Weights:
    """The parameters whose names, or whose modules' paths, match any of these shell patterns."""
    named, found = dict(model.named_parameters()), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        hits = {
            name
            for name in named
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not hits:
            raise InputError(f"No parameter matches {pattern!r}. {suggest(pattern, named)}")
        found |= hits
    if not found:
        raise InputError('`parameters` is empty. Give patterns such as "*lora*", or "*" for all.')
    return {name: x for name, x in named.items() if name in found}


def _signs(mask: Tensor) -> Tensor:
    """Random vectors of ±1 within the mask, whose outer products average to its diagonal."""
    bits = torch.randint(
        2, (_RANDOM_VECTORS, *mask.shape), generator=torch.Generator().manual_seed(0)
    )
    return (2 * bits - 1).to(mask) * mask
