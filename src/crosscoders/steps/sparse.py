"""The step on a CPU for every kind but relu. Only the encoder's product is dense."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, from_numpy

from crosscoders.config import Recipe
from crosscoders.products import linear_into
from crosscoders.scaling import row_weights
from crosscoders.selection import top_positive
from crosscoders.state import State
from crosscoders.steps.loss import NEAR, WEAK, residuals, threshold_slopes
from crosscoders.steps.update import Gradients, Step

BLOCK_WEIGHTS = 2**20
"""Weights updated at a time: few enough that their gradient never leaves the cache."""


class SparseStep(Step):
    """Works on the list of active (row, latent) pairs, sorted by row and then by latent.

    The state may hold several fits. A batch then has the rows of each in turn, and a row is paired
    only with latents of its own fit.
    """

    def __init__(self, state: State, recipe: Recipe, dtype: torch.dtype, distributed: bool) -> None:
        super().__init__(state, recipe, dtype, distributed)
        self.pre = self.encoder.new_empty(0, len(self.encoder) // state.fits)

    def gradients(self, x: Float[Tensor, "row unit"], penalty: Tensor | float) -> Gradients:
        """The gradients on `x`, with λ = `penalty`."""
        state, weight, x = self.state, row_weights(x), x.to(self.dtype)
        pre, prefixes = self._preactivations(x), len(self.recipe.prefixes) + 1
        (rows, size), latents = pre.shape, len(self.encoder)
        pairs = self._pairs(pre)
        bag = row = pairs // size
        latent = pairs - row * size
        if prefixes > 1:  # A bag is the latents that one prefix adds on one row.
            bag = row * prefixes + np.searchsorted(self.recipe.prefixes, latent, "right")
        if state.fits > 1:
            latent += row // (rows // state.fits) * size
        z = values = pre.view(-1).index_select(0, from_numpy(pairs))
        if jumps := self.recipe.kind == "jumprelu":
            cuts = state.threshold.index_select(0, from_numpy(latent))
            z = values * (values > cuts)

        bags = from_numpy(latent), from_numpy(_starts(np.bincount(bag, minlength=rows * prefixes)))
        parts = _bag_sums(self.decoder, *bags, z).view(rows, prefixes, -1)
        residual, slopes, offset = residuals(parts, x, state.offset.view(state.fits, -1), weight)
        dz = _sampled_dots(state.decoder, *bags, slopes.flatten(0, 1).float())

        counts = np.bincount(latent, minlength=latents)
        fired, threshold = from_numpy(counts), None
        if jumps:
            threshold = _sums(latent, threshold_slopes(values, cuts, dz, penalty), latents)
            fired = _sums(latent, (z > 0).float(), latents)
            dz *= z > 0
        elif penalty:
            slope = (z.float() / -WEAK).clamp_min_(-20).exp_()
            dz.addcmul_(slope, from_numpy(np.sqrt(weight.numpy()[:, 0])[row]), value=float(penalty))

        # NumPy sorts integers of 16 bits or fewer by radix.
        order = from_numpy(latent.astype(np.min_scalar_type(latents)).argsort(kind="stable"))
        by_latent = (t.index_select(0, order) for t in (from_numpy(bag), z, dz.to(self.dtype)))
        blocks = self._blocks(x, slopes, _starts(counts), *by_latent)
        return Gradients(residual, fired, _sums(latent, dz, latents), offset, blocks, threshold)

    def _preactivations(self, x: Tensor) -> Float[Tensor, "row latent"]:
        """Each row's product with the encoder of its own fit, in a buffer that is used again."""
        if len(self.pre) < len(x):
            self.pre = self.pre.new_empty(len(x), self.pre.shape[1])
        pre, bias = self.pre[: len(x)], self.state.bias.to(self.dtype)
        for one in zip(
            *(t.chunk(self.state.fits) for t in (pre, x, self.encoder, bias)), strict=True
        ):
            linear_into(*one)
        return pre

    def _pairs(self, pre: Float[Tensor, "row latent"]) -> Int[np.ndarray, " pair"]:
        """The positions in `pre.flatten()` that are active or, for jumprelu, nearly so."""
        if self.recipe.kind == "jumprelu":
            return np.flatnonzero((pre > ((1 - NEAR) * self.state.threshold).to(pre)).numpy())
        pools = pre if self.recipe.kind == "topk" else pre.view(self.state.fits, -1)
        return top_positive(pools, self.recipe.k * len(pre) // len(pools))

    def _blocks(
        self, x: Tensor, slopes: Tensor, starts: np.ndarray, bag: Tensor, z: Tensor, dz: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Both matrices' gradients, from pairs that are sorted by latent."""
        size = max(1, BLOCK_WEIGHTS // x.shape[1])
        row = bag // slopes.shape[1] if self.recipe.prefixes else bag
        for first in range(0, len(self.encoder), size):
            bounds = starts[first : first + size + 1]
            pairs, runs = slice(bounds[0], bounds[-1]), from_numpy(bounds - bounds[0])
            yield (
                slice(first, first + size),
                _bag_sums(x, row[pairs], runs, dz[pairs]),
                _bag_sums(slopes.flatten(0, 1), bag[pairs], runs, z[pairs]),
            )


def _sums(latent: np.ndarray, values: Tensor, latents: int) -> Float[Tensor, " latent"]:
    """Each latent's sum of the pairs' values."""
    return from_numpy(np.bincount(latent, values.numpy(), minlength=latents).astype(np.float32))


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
