"""A live model in which some features are restored, removed or scaled."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cl_interp.dictionaries.fitting import dictionaries
from cl_interp.dictionaries.pair import Pair
from cl_interp.errors import InputError
from cl_interp.models.hooked import HookedModel
from cl_interp.models.sites import as_positions, from_positions


class EditedModel(HookedModel):
    """A copy of one checkpoint. A feature's value depends on both ends of the pair, so each
    forward pass first runs those two up to the site."""

    def __init__(
        self, pair: Pair, checkpoint: int, restore: Sequence[int], factors: Mapping[int, float]
    ) -> None:
        fit, network = dictionaries(pair)[0].without_background(), pair.context.network
        if checkpoint not in pair.span:
            raise InputError(f"`checkpoint` must be from {pair.before} to {pair.after}.")
        restore, count = [int(feature) for feature in restore], len(fit.live)
        if unknown := [feature for feature in (*restore, *factors) if not 0 <= feature < count]:
            raise InputError(f"There is no feature {unknown[0]}: they run from 0 to {count - 1}.")
        study: Any = pair.context.sources
        super().__init__(copy.deepcopy(network(checkpoint).model), study.study.head)
        now = fit.directions[checkpoint - pair.before]
        wanted = now.clone()
        wanted[restore] = fit.directions[0, restore]
        for feature, factor in factors.items():
            wanted[feature] *= factor
        self._pair, self._fit, self._change = pair, fit, wanted - now
        self.add_perma_hook(pair.site, self._edit)

    def forward(self, inputs: Tensor) -> Any:
        """The edited model's output."""
        ends = [self._pair.context.network(s) for s in self._pair.ends]
        with torch.no_grad():
            latents = self._fit.encode(*(end.upto(self._pair.site)(inputs).float() for end in ends))
        self._difference = latents @ self._change
        return super().forward(ends[0].placed(inputs))

    def _edit(self, activation: Tensor, hook: Any) -> Tensor:
        return from_positions(
            as_positions(activation) + self._difference.to(activation), activation.shape
        )
