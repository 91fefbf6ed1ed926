"""Which dictionary to use: the finest one on which two fits, on disjoint images, agree.

A TopK crosscoder finds features that are truly sparse, even in superposition. But a real task's
activations mostly fill a few dimensions densely, and TopK tiles those differently in each fit;
there, what comes back is a few independent components.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

import crosscoders
from cl_interp.dictionaries.components import MAX_ROTATED, component_crosscoder
from cl_interp.dictionaries.encoding import encode, energies
from cl_interp.dictionaries.sample import MAX_AXES, NEARLY_ALL, Sample
from cl_interp.dictionaries.sparse import QUICK_STEPS, SparseFits
from cl_interp.features.stability import match
from crosscoders import Config, Crosscoder

PROMISING = 0.4
"""The agreement at which a quick TopK fit earns a full one."""
TRUSTED = {"topk": 0.7, "components": 0.9}
"""The agreement at which a design is used. Principal axes agree easily, so components need more."""


def fit_crosscoders(
    whole: Sample, halves: Sequence[Sample], seed: int, latents: int | None
) -> list[tuple[Crosscoder, int]]:
    """The crosscoder to report, and one of its design for each half. Each comes with the number of
    its latents, from the first, that may be features. `latents` forces a plain TopK design.

    Where the halves agree on a fine design, the first half's is reported. Otherwise images are too
    scarce to spare, and components are fitted to the whole. A small TopK crosscoder then follows,
    as a rival that shows how much of an account is owed to the design.
    """
    if coders := _fine(halves, seed, latents):
        return [(coder, len(coder.bias)) for coder in (coders[0], *coders)]
    rival = _rival(halves[0], seed)
    fits = [component_crosscoder(sample, damped=True) for sample in (whole, *halves)]
    return [*fits, (rival, len(rival.bias))]


def _fine(halves: Sequence[Sample], seed: int, latents: int | None) -> list[Crosscoder]:
    if latents:
        return [
            half.refitted(_trained(half.rows, Config(latents=latents, seed=2 * seed + n)))
            for n, half in enumerate(halves)
        ]
    sparse = SparseFits(halves, seed)
    if agreement(sparse.quick(), halves) >= PROMISING:
        coders = sparse.full()
        if agreement(coders, halves) >= TRUSTED["topk"]:
            return coders
    if all(half.rank(NEARLY_ALL, MAX_ROTATED + 1) <= MAX_ROTATED for half in halves):
        coders = [component_crosscoder(half, damped=False)[0] for half in halves]
        if agreement(coders, halves) >= TRUSTED["components"]:
            return coders
    return []


def _rival(sample: Sample, seed: int) -> Crosscoder:
    """Trained on the leading axes at their own sizes, so that its cost does not grow with width."""
    rank, k = sample.rank(0.9999, MAX_AXES), sample.rank(0.9, 16)
    sizes = sample.variances[:rank].sqrt()
    config = Config(latents=8 * k, k=k, steps=QUICK_STEPS, seed=seed)
    coder = _trained(sample.whitened(rank)[:, None] * sizes, config)
    return sample.crosscoder(coder.encoder[:, 0] * sizes, coder.bias, coder.kind, k)


def _trained(rows: Tensor, config: Config) -> Crosscoder:
    # A start from the principal axes would be the same for every seed.
    return crosscoders.train(rows, replace(config, init="rows", device=str(rows.device)))


def agreement(coders: Sequence[Crosscoder], samples: Sequence[Sample]) -> float:
    """The share of the variance in the second fit's rows that the first explains with sparse
    features that the second has too, at a correlation of 0.9."""
    rows = samples[1].rows
    ours, theirs = (encode(coder, rows) for coder in coders)
    energy = energies(coders[0], ours)
    sparse = (ours[: samples[1].old] > 0).float().mean(0) < 0.5
    agreed = energy[sparse & (match(ours, theirs).stability > 0.9)].sum() / energy.sum()
    unexplained = (rows - coders[0].decode(ours)).var(0).sum() / rows.var(0).sum()
    return float(agreed * (1 - unexplained))
