"""Which dictionary to use: the finest one on which two fits, on disjoint images, agree.

A TopK crosscoder finds features that are truly sparse, even in superposition. But a real task's
activations mostly fill a few dimensions densely, and TopK tiles those differently in each fit;
there, what comes back is a few independent components.
"""

from collections.abc import Sequence
from dataclasses import replace

import crosscoders
from cl_interp.dictionaries.components import MAX_ROTATED, component_crosscoder
from cl_interp.dictionaries.encoding import encode, energies
from cl_interp.dictionaries.sample import NEARLY_ALL, Sample
from cl_interp.dictionaries.sparse import QUICK_STEPS, SparseFits
from cl_interp.features.stability import match
from crosscoders import Config, Crosscoder

PROMISING = 0.4
"""The agreement at which a quick TopK fit earns a full one."""
TRUSTED = {"topk": 0.7, "components": 0.9}
"""The agreement at which a design is used. Principal axes agree easily, so components need more."""


def fit_crosscoders(
    samples: Sequence[Sample], seed: int, latents: int | None
) -> list[tuple[Crosscoder, int]]:
    """A crosscoder of one design for each of two samples; with `latents` given, a plain TopK one.
    Each comes with the number of its latents, from the first, that may be features.

    Where neither fine design is trusted, a third is a small TopK crosscoder of the first sample: a
    rival that shows how much of an account is owed to the design.
    """
    if latents:
        configs = (Config(latents=latents, seed=2 * seed + n) for n in range(len(samples)))
        return [(coder, latents) for coder in map(_plain, samples, configs)]
    sparse = SparseFits(samples, seed)
    if agreement(sparse.quick(), samples) >= PROMISING:
        coders = sparse.full()
        if agreement(coders, samples) >= TRUSTED["topk"]:
            return [(coder, len(coder.bias)) for coder in coders]
    if all(sample.rank(NEARLY_ALL, MAX_ROTATED + 1) <= MAX_ROTATED for sample in samples):
        fits = [component_crosscoder(sample, damped=False) for sample in samples]
        if agreement([coder for coder, _ in fits], samples) >= TRUSTED["components"]:
            return fits
    k = samples[0].rank(0.9, 16)
    rival = _plain(samples[0], Config(latents=8 * k, k=k, steps=QUICK_STEPS, seed=seed))
    return [*(component_crosscoder(sample, damped=True) for sample in samples), (rival, 8 * k)]


def _plain(sample: Sample, config: Config) -> Crosscoder:
    # A start from the principal axes would be the same for every seed.
    config = replace(config, init="rows", device=str(sample.rows.device))
    return crosscoders.refit(crosscoders.train(sample.rows, config, progress=False), sample.rows)


def agreement(coders: Sequence[Crosscoder], samples: Sequence[Sample]) -> float:
    """The share of the variance in the second fit's rows that the first explains with sparse
    features that the second has too, at a correlation of 0.9."""
    rows = samples[1].rows
    ours, theirs = (encode(coder, rows) for coder in coders)
    energy = energies(coders[0], ours)
    sparse = (ours[: len(samples[1].old)] > 0).float().mean(0) < 0.5
    agreed = energy[sparse & (match(ours, theirs).stability > 0.9)].sum() / energy.sum()
    unexplained = (rows - coders[0].decode(ours)).var(0).sum() / rows.var(0).sum()
    return float(agreed * (1 - unexplained))
