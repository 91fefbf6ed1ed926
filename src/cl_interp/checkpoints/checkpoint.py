"""What the pipeline asks of a checkpoint, and the case of a module that is already in memory."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from cl_interp.errors import InputError


@dataclass(frozen=True)
class Loaded:
    """A model that is the caller's to change, and what a reader should know of its loading."""

    model: nn.Module
    notes: tuple[str, ...] = ()


class Checkpoint(ABC):
    """A model as it stood at one task boundary."""

    name: str
    """What messages and the report call it."""

    @abstractmethod
    def load(self, score: Callable[[nn.Module], float]) -> Loaded:
        """Build the model. `score` is its accuracy on the newest task, to settle ambiguities."""

    def recipe(self) -> str | None:
        """A key of the files and settings behind `load`, or None if only loading can tell."""
        return None


class LiveCheckpoint(Checkpoint):
    """A module, which is copied and so never changed, or a function that returns one."""

    def __init__(self, source: Callable[..., object], name: str) -> None:
        self.source, self.name = source, name

    def load(self, score: Callable[[nn.Module], float]) -> Loaded:
        model = self.source if isinstance(self.source, nn.Module) else self.source()
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name} gave a {type(model).__name__}, not a torch.nn.Module.")
        return Loaded(copied(model, self.name))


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
