"""The view of a recorded study that an analysis gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from cl_interp.keys import key_of
from cl_interp.loading.loaded_study import LoadedStudy, require_loaded
from cl_interp.models.model import Model
from cl_interp.models.readouts import Readout
from cl_interp.models.sites import FEATURES
from cl_interp.store.findings import Findings
from cl_interp.store.outcomes import accuracy_matrix, outcomes
from cl_interp.store.shards import Shard
from cl_interp.store.site import Site
from cl_interp.store.store import Store
from cl_interp.study.layout import Split


@dataclass(frozen=True, eq=False, repr=False)
class Context(Store):
    """The store, with accuracies, models, inputs and a cache. It cannot be changed.

    Only `network`, `inputs`, and the readouts of inner sites need the study itself.
    """

    loaded: LoadedStudy | None = None
    """The study's models and images; None if only its folder is at hand."""
    findings: Mapping[str, Findings] = field(default_factory=dict)
    """What the run has found so far: "features", and each earlier analysis by its name."""
    code: str = ""
    """The key of the running analysis's code, which is part of every key in `cached`."""

    def predictions(self, checkpoint: int, task: int) -> Int[Tensor, " image"]:
        """The output that a checkpoint picks for each test image of a task that it has learned."""
        return outcomes(self, checkpoint, task).predictions

    def right(self, checkpoint: int, task: int) -> Bool[Tensor, " image"]:
        """Which of those picks are right."""
        return outcomes(self, checkpoint, task).right

    def margins(self, checkpoint: int, task: int) -> Float[Tensor, " image"]:
        """Each test image's right logit minus its strongest wrong one."""
        return outcomes(self, checkpoint, task).margins

    def accuracy(self) -> list[list[float | None]]:
        """`[i][j]`: test accuracy on task `j` after task `i`, or None where `j > i`."""
        return accuracy_matrix(self)

    def readout(
        self, checkpoint: int, site: str = FEATURES, task: int | None = None
    ) -> Readout | None:
        """The function from a site to the logits; None if a skip connection bypasses the site."""
        return Site(self, site, self.loaded).own_readout(checkpoint, task)

    def network(self, checkpoint: int, task: int | None = None) -> Model:
        """A checkpoint's model, on `device`, with its weights frozen. One that is told the task of
        its images is told `task`, by default its newest."""
        return require_loaded(self.loaded).model(checkpoint, task)

    def inputs(self, task: int, split: Split, rows: Sequence[int] | None = None) -> Tensor:
        """Inputs as the model takes them: all of a split, or those at these positions in it."""
        rows = range(len(self.rows(task, split))) if rows is None else rows
        return require_loaded(self.loaded).read(task, split, rows).inputs

    def cached(self, key: Any, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Tensors kept in the store, so that a stopped run resumes. `key` is any values that tell
        this result from others of the same store."""
        key = key_of(self.key, self.code, key)
        return self.shards.cached(key, lambda: Shard(compute()), owner=self.key).tensors
