"""What the pipeline asks of a checkpoint, and the case of a module that is already in memory."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import nn

from cl_interp.checkpoints.contents import Contents
from cl_interp.checkpoints.mismatches import tensors_of
from cl_interp.checkpoints.snapshots import copied
from cl_interp.errors import InputError


@dataclass(frozen=True)
class Loaded:
    """A model that is the caller's to change, and what a reader should know of its loading."""

    model: nn.Module
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """Reasons why it may not be the model that was trained, which only its user can dispel."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model as it stood at one moment of training."""

    source: Any
    """A module, which is copied and so never changed, or a function that returns one."""
    _: KW_ONLY
    task: int
    """The task that it was learning, or had just learned; -1 before the first."""
    step: int | None = None
    """The training step, which orders the checkpoints of one task. The last may have none."""
    name: str = ""
    """What messages and the report call it."""
    id: int | None = None
    """Its number in the store and in tables, which the study gives it. The last checkpoint of task
    `t` is number `t`; earlier ones within a task are numbered after all of those."""
    ignore: tuple[str, ...] = ()
    """Patterns of names of weights that play no part in its predictions."""

    @property
    def is_rebuilt(self) -> bool:
        """Whether we build the model and fill it, so that it may differ from the one trained."""
        return False

    def load(self, score: Callable[[nn.Module], float]) -> Loaded:
        """Build the model. `score` is its accuracy on the newest task, to settle ambiguities."""
        model = self.source if isinstance(self.source, nn.Module) else self.source()
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name} gave a {type(model).__name__}, not a torch.nn.Module.")
        return Loaded(copied(model, self.name))

    def contents(self, model: nn.Module) -> Contents:
        """All that was saved with `model`, which `load` gave."""
        return Contents(tensors_of(model, saved=True))

    def recipe(self) -> str | None:
        """A key of the files and settings behind `load`, or None if only loading can tell."""
        return None
