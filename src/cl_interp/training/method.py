"""What a training method is, and what it sees."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from cl_interp.models.heads import find_head, head_modules
from cl_interp.models.outputs import logits_of
from cl_interp.study.layout import Layout

CRITERIA = ("cross-entropy", "squared")
_OUT_OF_REACH = -1e4


@dataclass
class Learner:
    """The model, and the task that it is learning."""

    model: nn.Module
    layout: Layout
    task: int
    inputs: Tensor
    targets: Int[Tensor, " image"]
    ids: Int[Tensor, " image"]
    augment: Callable[[Tensor], Tensor]
    epoch: int = 0
    criterion: str = "cross-entropy"
    head_path: str | None = None
    """By default the head is found by running the model."""
    optimizer: torch.optim.Optimizer | None = None
    """None until the task's first step."""

    @cached_property
    def allowed(self) -> Bool[Tensor, "task output"]:
        """The outputs among which each task so far chooses, as far as the last output in use."""
        tasks = range(self.task + 1) if self.layout.scenario == "task" else [self.task]
        choices = [self.layout.choices(task, self.task) for task in tasks]
        allowed = torch.zeros(len(choices), max(int(c.max()) for c in choices) + 1).bool()
        for row, columns in enumerate(choices):
            allowed[row, columns] = True
        return allowed.to(self.targets.device).expand(self.task + 1, -1)

    @cached_property
    def head(self) -> list[nn.Module]:
        """The modules that turn the features into logits."""
        return head_modules(self.model, find_head(self.model, self.inputs[:4], self.head_path))

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        """The parameters that are trained."""
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def outputs(self, inputs: Tensor) -> Float[Tensor, "image output"]:
        """All the model's logits, those of classes still to come included."""
        return logits_of(self.model(inputs))

    def logits(self, inputs: Tensor) -> Float[Tensor, "image output"]:
        """The model's logits, as far as the last output in use."""
        return self.outputs(inputs)[:, : self.allowed.shape[1]]

    def features(self, inputs: Tensor) -> Float[Tensor, "image width"]:
        """The head's input."""
        seen: list[Tensor] = []
        with self.head[0].register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            self.model(inputs)
        return seen[0].flatten(1)

    def masked(self, logits: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Logits with the outputs that each image's task (by default the current) cannot choose
        put out of reach."""
        return logits.masked_fill(~self._choices(tasks), _OUT_OF_REACH)

    def error(
        self,
        logits: Tensor,
        targets: Tensor,
        tasks: Tensor | None = None,
        among: Tensor | None = None,
    ) -> Tensor:
        """The mean loss of these logits among each image's choices, or the outputs that the mask
        `among` marks. `targets` holds an output for each image, or a row of soft targets."""
        logits = logits[:, : self.allowed.shape[1]]
        choices = self._choices(tasks) if among is None else among
        if self.criterion == "cross-entropy":
            return nn.functional.cross_entropy(logits.masked_fill(~choices, _OUT_OF_REACH), targets)
        goals = targets if targets.is_floating_point() else self.one_hot(targets)
        return ((logits - goals) * choices).square().sum() / (2 * len(logits))

    def loss(self, inputs: Tensor, targets: Tensor, tasks: Tensor | None = None) -> Tensor:
        """The schedule's loss on a batch."""
        return self.error(self.outputs(inputs), targets, tasks)

    def one_hot(self, targets: Int[Tensor, " image"]) -> Float[Tensor, "image output"]:
        """Targets as rows."""
        return nn.functional.one_hot(targets, self.allowed.shape[1]).float()

    def _choices(self, tasks: Tensor | None) -> Tensor:
        return self.allowed[self.task if tasks is None else tasks]


class Method:
    """Plain fine-tuning. Another method overrides some of these steps.

    Its public attributes are its settings, and tell one run's saved checkpoints from another's.
    Keep what it learns in attributes that begin with an underscore, and reset them at task 0.
    """

    def begin(self, learner: Learner) -> None:
        """Before a task."""

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        """The loss on one batch of the current task."""
        return learner.loss(inputs, targets)

    def stepped(self, learner: Learner) -> None:
        """After each optimiser step."""

    def end(self, learner: Learner) -> None:
        """After a task. A resumed run calls `begin` and `end` on each saved task, with no steps."""

    def replayed(self) -> list[int]:
        """The ids of the old rows that are replayed during the current task."""
        return []

    def key_parts(self) -> dict[str, Any]:
        """Its settings, which with its code tell its checkpoints from another run's."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self.key_parts().items())
        return f"{type(self).__name__}({', '.join(settings)})"
