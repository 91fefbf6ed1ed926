"""A `forward` that takes more than a batch, such as the task."""

import copy
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from cl_interp.memory import tolerating
from cl_interp.models.outputs import logits_of

_TASK = re.compile(r"t|(cur(rent)?_)?task(_?(ids?|idx|index|labels?|num(ber)?))?")


def task_parameter(module: nn.Module) -> str | None:
    """The parameter by which `forward` takes a task. One that defaults to None is left alone:
    that is how a model says that it does without."""
    if any(
        isinstance(getattr(x, "__self__", None), _Arguments) for x in module._forward_hooks.values()
    ):
        return None  # It has been given its task.
    others = list(inspect.signature(module.forward).parameters.values())[1:]
    named = (x for x in others if _TASK.fullmatch(x.name.lower()) and x.default is not None)
    return next((parameter.name for parameter in named), None)


@dataclass(frozen=True)
class _Arguments:
    """The hooks that complete a call, and spread one task's logits over all tasks' outputs."""

    keywords: Mapping[str, Any]
    per_image: str | None
    """The keyword, if any, that is repeated for each image."""
    columns: Int[Tensor, " column"] | None
    outputs: int

    def complete(self, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        keywords = dict(self.keywords)
        if self.per_image:
            task, inputs = keywords[self.per_image], args[0]
            keywords[self.per_image] = torch.full((len(inputs),), task, device=inputs.device)
        return args, keywords | kwargs

    def spread(self, module: nn.Module, args: tuple, output: Any) -> Any:
        if self.columns is None or (logits := logits_of(output)).shape[1] != len(self.columns):
            return output
        spread = logits.new_zeros(len(logits), self.outputs)
        return spread.index_copy(1, self.columns.to(logits.device), logits)


def with_arguments(
    module: nn.Module,
    keywords: Mapping[str, Any],
    task: int,
    inputs: Tensor,
    columns: Int[Tensor, " column"] | None = None,
    outputs: int = 0,
) -> nn.Module:
    """A view of `module`, with the same layers, that takes a batch alone.

    Its task is given as a number or, if the model fails on these `inputs` with that, as one for
    each image. Where it then returns a logit for each of `columns`, they are put there among
    `outputs`.
    """
    name = task_parameter(module)
    keywords = {name: task, **keywords} if name else keywords
    if not keywords:
        return module

    def view(per_image: str | None) -> nn.Module:
        twin, hooks = copy.copy(module), _Arguments(keywords, per_image, columns, outputs)
        own_hooks = {k: copy.copy(x) for k, x in vars(module).items() if k.startswith("_forward")}
        vars(twin).update(own_hooks)
        twin.register_forward_pre_hook(hooks.complete, with_kwargs=True)
        twin.register_forward_hook(hooks.spread)
        return twin.eval()

    for per_image in (None, name) if name else ():
        with tolerating(Exception), torch.no_grad():
            weight = next(module.parameters())
            view(per_image)(inputs.to(weight if inputs.is_floating_point() else weight.device))
            return view(per_image)
    return view(None)
