"""A rule from features to logits that a method predicts with in place of its saved head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.models.heads import OUTPUT, head_modules
from cl_interp.models.model import Model
from cl_interp.models.outputs import logits_of, slot_of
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

    def of_task(
        self, task: int, rows: Sequence[int] | None = None
    ) -> tuple[Float[Tensor, "image width"], Int[Tensor, " image"]]:
        """The head's input on a task's training images, or on those at these positions, and the
        right output for each."""
        examples, features, labels = self.study.examples(task, "train"), [], []
        rows = range(len(examples)) if rows is None else rows
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            batch = examples.read(rows[start : start + _ROWS_AT_ONCE])
            features.append(self.of_inputs(batch.inputs))
            labels.append(batch.labels)
        return torch.cat(features), self.layout.targets(torch.cat(labels)).to(self.model.device)

    @torch.no_grad()
    def of_inputs(self, inputs: Tensor) -> Float[Tensor, "image width"]:
        """The head's input on any images, prepared as the model takes them."""
        batches = inputs.split(self.model.batch_size)
        return torch.cat([self.model.upto(FEATURES)(batch).flatten(1) for batch in batches])


def predict_with(classify: Callable[[Tensor], Tensor], model: Model) -> None:
    """Make the module return `classify(features)` in place of its own logits. Its sites keep their
    names, and a copy of it keeps the rule."""
    hooks = _Replacement(classify, from_output=model.head_paths[0].endswith(OUTPUT))
    for head in head_modules(model.model, model.head_paths[:1]):
        head.register_forward_hook(hooks.keep_features, with_kwargs=True)
    model.model.register_forward_hook(hooks.replace_logits)


class _Replacement:
    def __init__(self, classify: Callable[[Tensor], Tensor], from_output: bool) -> None:
        self._classify, self._from_output = classify, from_output
        self._features: dict[nn.Module, Tensor] = {}

    def keep_features(self, head: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        values = output if self._from_output else (*args, *kwargs.values())
        self._features[head] = values if isinstance(values, Tensor) else values[slot_of(values)]

    def replace_logits(self, module: nn.Module, args: tuple, output: Any) -> Tensor:
        features, self._features = self._features.values(), {}
        return self._classify(torch.cat([h.flatten(1) for h in features], 1))

    def key_parts(self) -> Any:
        return self._classify, self._from_output


def correct_bias(model: Model, layout: Layout, factors: Float[Tensor, "task 2"]) -> None:
    """Make the module scale and shift each task's logits, as BiC does."""
    scale = torch.ones(model.example_logits.shape[1])
    shift = torch.zeros_like(scale)
    for task, (factor, offset) in enumerate(factors):
        columns = layout.columns(task)[layout.columns(task) < len(scale)]
        scale[columns], shift[columns] = factor, offset
    model.model.register_forward_hook(_Correction(scale, shift))


@dataclass(frozen=True, eq=False)
class _Correction:
    scale: Float[Tensor, " output"]
    shift: Float[Tensor, " output"]

    def __call__(self, module: nn.Module, args: tuple, output: Any) -> Tensor:
        logits = logits_of(output)
        return logits * self.scale.to(logits) + self.shift.to(logits)
