"""What the pipeline asks of a checkpoint, and the case of a module that is already in memory."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import nn

from cl_interp.errors import InputError


@dataclass(frozen=True)
class Loaded:
    """A model that is the caller's to change, and what a reader should know of its loading."""

    model: nn.Module
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model as it stood at one moment of training."""

    source: Any
    """A module, which is copied and so never changed, or a function that returns one."""
    _: KW_ONLY
    task: int
    """The task that it was learning, or had just learned; -1 before the first."""
    step: int | None = None
    """The training step, which orders the checkpoints of one task."""
    name: str = ""
    """What messages and the report call it."""
    id: int | None = None
    """Its number in the store and in tables, which the study gives it. The last checkpoint of task
    `t` is number `t`; earlier ones within a task are numbered after all of those."""

    def load(self, score: Callable[[nn.Module], float]) -> Loaded:
        """Build the model. `score` is its accuracy on the newest task, to settle ambiguities."""
        model = self.source if isinstance(self.source, nn.Module) else self.source()
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name} gave a {type(model).__name__}, not a torch.nn.Module.")
        return Loaded(copied(model, self.name))

    def recipe(self) -> str | None:
        """A key of the files and settings behind `load`, or None if only loading can tell."""
        return None


def copied(model: nn.Module, name: str = "The model") -> nn.Module:
    """A copy of the model, without its wrappers."""
    model = unwrapped(model)
    # Outputs that a model keeps as attributes cannot be copied while they hold a graph.
    kept = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach() for t in kept if getattr(t, "grad_fn", None) is not None}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot be copied ({error}). Pass only the network inside it."
        ) from error


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)
