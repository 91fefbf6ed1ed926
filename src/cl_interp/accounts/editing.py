"""A live model in which some features are restored, removed or scaled."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cl_interp.accounts.attribution import predicted_mean
from cl_interp.accounts.pair import Pair
from cl_interp.accounts.restoration import direction_changes
from cl_interp.dictionaries.fitting import load_dictionary
from cl_interp.errors import InputError
from cl_interp.models.hooked import HookedModel
from cl_interp.models.sites import as_positions, from_positions


class EditedModel(HookedModel):
    """A copy of one checkpoint. It predicts the features' values from its own activations."""

    def __init__(
        self, pair: Pair, checkpoint: int, restore: Sequence[int], factors: Mapping[int, float]
    ) -> None:
        dictionary = load_dictionary(pair.site)
        if checkpoint not in pair.span:
            raise InputError(f"`checkpoint` must be from {pair.before} to {pair.after}.")
        restore, count = [int(feature) for feature in restore], len(dictionary)
        if unknown := [feature for feature in (*restore, *factors) if not 0 <= feature < count]:
            known = f"they run from 0 to {count - 1}" if count else "this site has none"
            raise InputError(f"There is no feature {unknown[0]}: {known}.")
        if restore and not pair.coordinates[checkpoint].related:
            raise InputError(
                f"Checkpoints {pair.before} and {checkpoint} have unrelated units, so a direction "
                "of the one cannot be restored in the other."
            )
        sources: Any = pair.context.sources
        super().__init__(copy.deepcopy(pair.context.network(checkpoint).model), sources.study.head)
        now = dictionary.directions[checkpoint]
        restoring = torch.zeros_like(now)
        restoring[restore] = direction_changes(pair, dictionary, checkpoint, pair.before)[restore]
        wanted = now + restoring
        for feature, factor in factors.items():
            wanted[feature] *= factor
        self._dictionary, self._checkpoint, self._change = dictionary, checkpoint, wanted - now
        # Restoring leaves the task's mean activation where it is, as in the report.
        self._shift = -predicted_mean(pair, dictionary, checkpoint) @ restoring
        self._place = pair.context.network(checkpoint).placed
        self.add_perma_hook(pair.site.name, self._edit)

    def forward(self, inputs: Tensor) -> Any:
        """The edited model's output."""
        return super().forward(self._place(inputs))

    def _edit(self, activation: Tensor, hook: Any) -> Tensor:
        h = as_positions(activation)
        difference = self._dictionary.predict(h.float(), self._checkpoint) @ self._change
        return from_positions(h + (difference + self._shift).to(h), activation.shape)
