"""A rule from features to logits that a method predicts with in place of its saved head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.models.heads import head_modules
from cl_interp.models.model import Model
from cl_interp.models.sites import FEATURES
from cl_interp.study.layout import Layout
from cl_interp.study.study import Study

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class TrainingFeatures:
    """What a classifier is fitted to: one checkpoint's features of the training images."""

    checkpoint: Checkpoint
    study: Study
    model: Model

    @property
    def layout(self) -> Layout:
        """Each task's classes, and the outputs that stand for them."""
        return self.study.layout

    @torch.no_grad()
    def of_task(self, task: int) -> tuple[Float[Tensor, "image width"], Int[Tensor, " image"]]:
        """The head's input on a task's training images, and the right output for each."""
        examples, labels = self.study.examples(task, "train"), []
        features: list[Tensor] = []
        for rows in torch.arange(len(examples)).split(_ROWS_AT_ONCE):
            batch = examples.read(rows.tolist())
            features += map(self.model.upto(FEATURES), batch.inputs.split(self.model.batch_size))
            labels.append(batch.labels)
        targets = self.layout.targets(torch.cat(labels)).to(self.model.device)
        return torch.cat(features).flatten(1), targets


def predict_with(classify: Callable[[Tensor], Tensor], model: Model) -> None:
    """Make the module return `classify(features)` in place of its own logits. Its sites keep their
    names, and a copy of it keeps the rule."""
    hooks = _Replacement(classify)
    for head in head_modules(model.model, model.head_paths[:1]):
        head.register_forward_hook(hooks.keep_features, with_kwargs=True)
    model.model.register_forward_hook(hooks.replace_logits)


class _Replacement:
    def __init__(self, classify: Callable[[Tensor], Tensor]) -> None:
        self._classify = classify
        self._features: dict[nn.Module, Tensor] = {}

    def keep_features(self, head: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        self._features[head] = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))

    def replace_logits(self, module: nn.Module, args: tuple, output: Any) -> Tensor:
        features, self._features = self._features.values(), {}
        return self._classify(torch.cat([h.flatten(1) for h in features], 1))
