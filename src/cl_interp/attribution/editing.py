"""A live model in which some features are restored, removed or scaled."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.attribution.blame import predicted_mean
from cl_interp.attribution.restoration import direction_changes
from cl_interp.data.examples import IMAGE
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.errors import InputError
from cl_interp.loading.loaded_study import require_loaded
from cl_interp.models.axes import resized
from cl_interp.models.hooked import HookedModel


class EditedModel(HookedModel):
    """A copy of one checkpoint. It predicts the features' values from its own activations."""

    def __init__(
        self,
        pair: Pair,
        dictionary: Dictionary,
        checkpoint: int,
        restore: Sequence[int],
        factors: Mapping[int, float],
    ) -> None:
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
        loaded = require_loaded(pair.site.loaded)
        if loaded.study.kind != IMAGE and (pair.text or pair.site.info.positions > 1):
            raise InputError(
                "Features are edited in classifiers of images, and at a text classifier's "
                '"features". For other sites, hook the model with `result.dictionary()`.'
            )
        model = loaded.model(checkpoint, pair.task)
        super().__init__(copy.deepcopy(model.model), loaded.study.head)
        now = dictionary.directions[checkpoint]
        restoring = torch.zeros_like(now)
        restoring[restore] = direction_changes(pair, dictionary, checkpoint, pair.before)[restore]
        wanted = now + restoring
        for feature, factor in factors.items():
            wanted[feature] *= factor
        self._dictionary, self._checkpoint, self._change = dictionary, checkpoint, wanted - now
        # Restoring leaves the task's mean activation where it is, as in the report.
        self._shift = -predicted_mean(pair, dictionary, checkpoint) @ restoring
        self._place, self._axes = model.placed, model.axes(pair.site.name)
        self.add_perma_hook(pair.site.name, self._edit)

    def forward(self, inputs: Tensor, **kwargs: Any) -> Any:  # type: ignore[override]
        """The edited model's output."""
        return super().forward(self._place(inputs), **kwargs)

    def _edit(self, activation: Tensor, hook: Any) -> Tensor:
        h = self._axes.as_positions(activation)
        values = self._dictionary.predict(
            resized(h.float(), self._change.shape[1]), self._checkpoint
        )
        difference = resized(values @ self._change + self._shift, h.shape[2])
        return self._axes.from_positions(h + difference.to(h), activation.shape)
