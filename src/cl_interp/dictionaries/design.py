"""Which dictionary to use: the finest one on which two fits, on disjoint images, agree.

A TopK crosscoder finds features that are truly sparse, even in superposition. But a real task's
activations mostly fill a few dimensions densely, and TopK tiles those differently in each fit;
there, what comes back is a few independent components.
"""

from collections.abc import Sequence

import crosscoders
from cl_interp.dictionaries.components import MAX_ROTATED, component_crosscoder
from cl_interp.dictionaries.sample import NEARLY_ALL, Sample
from cl_interp.dictionaries.sparse import SparseFits, energies
from cl_interp.features.stability import match
from crosscoders import Crosscoder

PROMISING, TRUSTED = 0.4, 0.85
"""The agreement at which a quick fit earns a full one, and at which a design is used."""
LEADING = 0.9
"""The share of the variance whose components are reliable in dense activations."""


def fit_crosscoders(samples: Sequence[Sample], seed: int, latents: int | None) -> list[Crosscoder]:
    """A crosscoder of one design for each of two samples; with `latents` given, that is TopK.

    Where neither fine design is trusted, a third is the first sample's TopK crosscoder: a rival
    that shows how much of an account is owed to the design.
    """
    sparse = SparseFits(samples, seed, latents)
    if latents:
        return sparse.full()
    rivals = sparse.quick()
    if (
        agreement(rivals, samples) >= PROMISING
        and agreement(rivals := sparse.full(), samples) >= TRUSTED
    ):
        return rivals
    if all(sample.rank(NEARLY_ALL, MAX_ROTATED + 1) <= MAX_ROTATED for sample in samples):
        coders = [component_crosscoder(sample, NEARLY_ALL) for sample in samples]
        if agreement(coders, samples) >= TRUSTED:
            return coders
    return [*(component_crosscoder(sample, LEADING) for sample in samples), rivals[0]]


def agreement(coders: Sequence[Crosscoder], samples: Sequence[Sample]) -> float:
    """The share of the variance in the second fit's rows that the first explains with sparse
    features that the second has too, at a correlation of 0.9."""
    rows = samples[1].rows
    ours, theirs = (coder.encode(rows) for coder in coders)
    energy = energies(coders[0], ours)
    sparse = (ours[: len(samples[1].old)] > 0).float().mean(0) < 0.5
    agreed = energy[sparse & (match(ours, theirs).stability > 0.9)].sum() / energy.sum()
    return float(agreed * (1 - crosscoders.evaluate(coders[0], rows).fvu.nanmean()))
