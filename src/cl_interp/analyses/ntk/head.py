"""The kernel of a linear head on frozen features: `K = G ⊗ I`, with `G` their Gram matrix."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cl_interp.analyses.moments import rank
from cl_interp.analyses.ntk.drift import RELATIVE_RIDGE, Modes
from cl_interp.errors import require_positive

_CHUNK = 4096


class HeadKernel:
    """Has the methods of `NetworkKernel`, with features for inputs. Each is exact, in float64, and
    works on matrices of the features' width, so its time is linear in the number of images.

    `trained` marks, for each new image, the outputs that its loss covers; by default all.
    """

    def __init__(self, outputs: int, bias: bool = True) -> None:
        self.outputs, self.bias = outputs, bias

    def forecast(
        self,
        old: Float[Tensor, "old width"],
        new: Float[Tensor, "new width"],
        residuals: Float[Tensor, "new output"],
        ridge: float | None = None,
        trained: Bool[Tensor, "new output"] | None = None,
    ) -> Float[Tensor, "old output"]:
        """`Δf_A = −K_AB (K_BB + λI)⁻¹ (f_B − y_B)`, where `residuals` is `f_B − y_B`."""
        require_positive(ridge=ridge)
        if ridge is None:
            ridge = RELATIVE_RIDGE * (float(new.norm()) ** 2 / len(new) + self.bias) or 1.0
        step = new.new_zeros(new.shape[1] + self.bias, self.outputs, dtype=torch.float64)
        for rows, columns in self._blocks(new, trained):
            chunks = zip(self._chunks(new[rows]), residuals[rows].split(_CHUNK), strict=True)
            gradient = sum(h.T @ r[:, columns].double() for h, r in chunks)
            gram = self._gram(new[rows])
            gram.diagonal().add_(ridge)
            step[:, columns] = -torch.linalg.solve(gram, gradient)
        return torch.cat([(h @ step).to(residuals.dtype) for h in self._chunks(old)])

    def coupling(
        self,
        old: Float[Tensor, "old width"],
        new: Float[Tensor, "new width"],
        trained: Bool[Tensor, "new output"] | None = None,
    ) -> Float[Tensor, "old output"]:
        """The squared norm of each row of `K_AB`. Their sum is `‖K_AB‖_F²`."""
        squares = old.new_zeros(len(old), self.outputs, dtype=torch.float64)
        for rows, columns in self._blocks(new, trained):
            gram = self._gram(new[rows])
            squares[:, columns] = torch.cat([(h @ gram * h).sum(1) for h in self._chunks(old)])[
                :, None
            ]
        return squares

    def modes(
        self, old: Float[Tensor, "old width"], count: int, outputs: Sequence[int] | None = None
    ) -> Modes:
        """Up to `count` leading eigenspaces of `K_AA`, on these outputs or all."""
        require_positive(count=count)
        values, axes = (x.flip(-1) for x in torch.linalg.eigh(self._gram(old)))
        count = min(count, rank(values.clamp(min=0).sqrt()))
        whiten = axes[:, :count] / values[:count].sqrt()
        vectors = torch.cat([h @ whiten for h in self._chunks(old)]).T[:, :, None]
        return Modes(values[:count], vectors, self.outputs if outputs is None else len(outputs))

    def _chunks(self, features: Tensor) -> Iterator[Tensor]:
        for h in features.split(_CHUNK):
            yield torch.nn.functional.pad(h.double(), (0, int(self.bias)), value=1)

    def _gram(self, features: Tensor) -> Tensor:
        return sum(h.T @ h for h in self._chunks(features))  # type: ignore[return-value]

    def _blocks(
        self, new: Tensor, trained: Tensor | None
    ) -> Iterator[tuple[Tensor | slice, Tensor | slice]]:
        """Each set of outputs that the same images train, after those images."""
        if trained is None or trained.all():
            yield slice(None), slice(None)
            return
        left = trained.any(0)
        while left.any():
            rows = trained[:, left.int().argmax()]
            columns = (trained == rows[:, None]).all(0)
            left &= ~columns
            yield rows, columns
