"""TopK crosscoders that seek sparse features: whitened, so that weak ones count, and pruned."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

import crosscoders
from cl_interp.dictionaries.encoding import energies
from cl_interp.dictionaries.sample import MAX_AXES, Sample
from cl_interp.features.geometry import unit
from crosscoders import Config, Crosscoder

MAX_LATENTS = 512
QUICK_STEPS = 400
DUPLICATE = 0.9
"""The cosine above which two latents' directions are one feature, split."""


class SparseFits:
    """One TopK crosscoder for each sample: first a quick fit, then a full one if it is worth it."""

    def __init__(self, samples: Sequence[Sample], seed: int) -> None:
        self.samples = samples
        # The faintest axes are what tells sibling features apart.
        rank = min(sample.rank(0.9999, MAX_AXES) for sample in samples)
        self._inputs = [sample.whitened(rank)[:, None] for sample in samples]
        size = max(min(6 * rank, len(samples[0].rows) // 16, MAX_LATENTS), 4)
        self._configs = [
            Config(latents=size, init="rows", seed=len(samples) * seed + n, device=str(x.device))
            for n, x in enumerate(self._inputs)
        ]

    def quick(self) -> list[Crosscoder]:
        """Good enough to tell whether the activations are sparse at all."""
        return self._on_activations(
            self._train([replace(x, steps=QUICK_STEPS) for x in self._configs])
        )

    def full(self) -> list[Crosscoder]:
        """Trained until the held-out error stops falling, then again without the duplicates."""
        start = [
            _pruned(coder, x)
            for coder, x in zip(self._train(self._configs), self._inputs, strict=True)
        ]
        configs = [
            replace(config, latents=len(coder.bias), k=coder.k, revive=False, steps=2 * QUICK_STEPS)
            for config, coder in zip(self._configs, start, strict=True)
        ]
        return self._on_activations(self._train(configs, start))

    def _train(
        self, configs: list[Config], start: list[Crosscoder] | None = None
    ) -> list[Crosscoder]:
        return crosscoders.train_many(self._inputs, configs, start=start, progress=False)

    def _on_activations(self, coders: list[Crosscoder]) -> list[Crosscoder]:
        return [
            sample.crosscoder(coder.encoder[:, 0], coder.bias, coder.kind, coder.k)
            for sample, coder in zip(self.samples, coders, strict=True)
        ]


def _pruned(coder: Crosscoder, rows: Tensor) -> Crosscoder:
    """Without latents that repeat a stronger one, or that explain next to nothing."""
    energy, order = energies(coder, coder.encode(rows)).sort(descending=True)
    directions = unit(coder.directions.flatten(1))[order]
    repeats = ((directions @ directions.T).tril(-1) > DUPLICATE).any(1)
    kept = order[~repeats & (energy >= 0.02 * energy[len(energy) // 8])]
    weights = {name: x if name == "offset" else x[kept] for name, x in coder.weights.items()}
    return Crosscoder(**weights, kind="topk", k=min(coder.k or 1, len(kept)), threshold=0.0)
