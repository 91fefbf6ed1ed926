"""The step for topk and batchtopk on a CPU. Only the encoder's product is dense."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, from_numpy

from crosscoders.config import Recipe
from crosscoders.scaling import row_weights
from crosscoders.state import State
from crosscoders.steps.dense import WEAK, DenseStep, Gradients
from crosscoders.steps.selection import top_positive

BLOCK_WEIGHTS = 2**20
"""Weights updated at a time: few enough that their gradient never leaves the cache."""


class SparseStep(DenseStep):
    """Works on the list of active (row, latent) pairs, sorted by row and then by latent."""

    def __init__(self, state: State, recipe: Recipe, dtype: torch.dtype, distributed: bool) -> None:
        super().__init__(state, recipe, dtype, distributed)
        self.pre = self.encoder.new_empty(0, len(self.encoder))

    def gradients(self, x: Float[Tensor, "row unit"], penalty: Tensor | float) -> Gradients:
        """The gradients on `x`, with λ = `penalty`."""
        weight, x = row_weights(x), x.to(self.dtype)
        rows, latents = len(x), len(self.encoder)
        if len(self.pre) < rows:
            self.pre = self.pre.new_empty(rows, latents)
        pre = self.preactivations(x, out=self.pre[:rows])
        pools = pre if self.recipe.kind == "topk" else pre.view(1, -1)
        active = top_positive(pools, self.recipe.k * rows // len(pools))
        row = active // latents
        latent = active - row * latents
        z = pre.view(-1).index_select(0, from_numpy(active))

        by_row = from_numpy(latent), from_numpy(_starts(np.bincount(row, minlength=rows)))
        residual = self.residual(_bag_sums(self.decoder, *by_row, z), x, weight)
        dz = _sampled_dots(self.state.decoder, *by_row, residual.float())
        if penalty:
            slope = (z.float() / -WEAK).clamp_min_(-20).exp_()
            dz.addcmul_(slope, from_numpy(np.sqrt(weight.numpy()[:, 0])[row]), value=float(penalty))

        fired = np.bincount(latent, minlength=latents)
        bias = np.bincount(latent, dz.numpy(), minlength=latents).astype(np.float32)
        # NumPy sorts integers of 16 bits or fewer by radix.
        order = from_numpy(latent.astype(np.min_scalar_type(latents)).argsort(kind="stable"))
        by_latent = (t.index_select(0, order) for t in (from_numpy(row), z, dz.to(self.dtype)))
        blocks = self._blocks(x, residual, _starts(fired), *by_latent)
        return Gradients(residual, from_numpy(fired), from_numpy(bias), blocks)

    def _blocks(
        self, x: Tensor, residual: Tensor, starts: np.ndarray, row: Tensor, z: Tensor, dz: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Both matrices' gradients, from pairs that are sorted by latent."""
        size = max(1, BLOCK_WEIGHTS // x.shape[1])
        for first in range(0, len(self.encoder), size):
            bounds = starts[first : first + size + 1]
            pairs = slice(bounds[0], bounds[-1])
            bags = row[pairs], from_numpy(bounds - bounds[0])
            yield (
                slice(first, first + size),
                _bag_sums(x, *bags, dz[pairs]),
                _bag_sums(residual, *bags, z[pairs]),
            )


def _starts(counts: np.ndarray) -> np.ndarray:
    """Where each run of these lengths starts, and where the last one ends."""
    return np.concatenate([[0], counts.cumsum()])


def _bag_sums(table: Tensor, index: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """For each run of entries, Σ weights[i] table[index[i]]."""
    return torch.nn.functional.embedding_bag(
        index, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _sampled_dots(table: Tensor, index: Tensor, starts: Tensor, rows: Tensor) -> Tensor:
    """For each entry i of the n-th run, table[index[i]] · rows[n]."""
    with warnings.catch_warnings(action="ignore"):  # Torch announces CSR tensors as beta.
        dots = torch.sparse_csr_tensor(
            starts,
            index,
            rows.new_zeros(len(index)),
            (len(rows), len(table)),
            check_invariants=False,
        )
    return torch.sparse.sampled_addmm(dots, rows, table.T, beta=0, out=dots).values()
