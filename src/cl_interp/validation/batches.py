"""Accuracy in a framework's own batches, for a model whose logits depend on the batch."""

from functools import partial

import torch
from torch import Tensor

from cl_interp.errors import InputError
from cl_interp.keys import code_key, key_of
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.models.outputs import logits_of
from cl_interp.progress import progress
from cl_interp.store.manifest import LOGITS, BatchedAccuracy
from cl_interp.store.outcomes import accuracy_matrix
from cl_interp.store.shards import Shard
from cl_interp.store.store import Store
from cl_interp.validation.rebuild import check_logged

_Order = list[list[tuple[int, int]]]
"""Runs of test images, each image as its task and its position. No batch spans two runs."""


def check_logged_batches(loaded: LoadedStudy, store: Store) -> BatchedAccuracy | None:
    """Compare `expected_accuracy` with ours. With `expected_batch_size`, ours is that in such
    batches, and is returned."""
    study, size = loaded.study, loaded.study.expected_batch_size
    depends = any(info.per_image for info in store.manifest.checkpoints.values())
    if not depends or size is None:
        try:
            check_logged(study, accuracy_matrix(store))
        except InputError as error:
            if not depends:
                raise
            raise InputError(
                f"{error} But first: this model's logits depend on the other images in its batch, "
                "and it was run on one at a time. Give the batch size of the framework's "
                "evaluation as `expected_batch_size`."
            ) from error
        return None
    errors = []
    for order in (_class_by_class, _task_by_task):
        accuracy = [
            _accuracies(loaded, store, checkpoint, order(store, checkpoint), size)
            for checkpoint in progress(store.layout.tasks, "Testing in batches", "checkpoints")
        ]
        try:
            check_logged(study, accuracy)
            return BatchedAccuracy(batch_size=size, accuracy=accuracy)
        except InputError as error:
            errors.append(error)
    raise InputError(f"In batches of {size}, {errors[0]}")


def _class_by_class(store: Store, checkpoint: int) -> _Order:
    """As in PyCIL and PILOT: all tasks so far in one run, sorted by output."""
    tasks = range(checkpoint + 1)
    by_output = {t: store.rows(t, "test").targets.argsort(stable=True).tolist() for t in tasks}
    return [[(task, row) for task, rows in by_output.items() for row in rows]]


def _task_by_task(store: Store, checkpoint: int) -> _Order:
    """As in Mammoth, FACIL and Avalanche: each task on its own, in the data's order."""
    tasks = range(checkpoint + 1)
    return [[(task, row) for row in range(len(store.rows(task, "test")))] for task in tasks]


def _accuracies(
    loaded: LoadedStudy, store: Store, checkpoint: int, order: _Order, size: int
) -> list[float | None]:
    layout = store.layout
    seen = [store.stored(task, "test", LOGITS, checkpoint) for task in range(checkpoint + 1)]
    key = key_of(seen, list(map(torch.tensor, order)), size, code_key(__name__))
    logits = store.shards.cached(key, partial(_run, loaded, checkpoint, order, size)).tensors
    found: list[float | None] = [None] * len(layout.tasks)
    for task in range(checkpoint + 1):
        picked = layout.predict(logits[str(task)], task, checkpoint)
        found[task] = float((picked == store.rows(task, "test").targets).double().mean())
    return found


@torch.no_grad()
def _run(loaded: LoadedStudy, checkpoint: int, order: _Order, size: int) -> Shard:
    logits: dict[int, dict[int, Tensor]] = {}
    for batch in (run[start : start + size] for run in order for start in range(0, len(run), size)):
        tasks = dict.fromkeys(task for task, _ in batch)
        parts = [loaded.read(t, "test", [row for x, row in batch if x == t]).inputs for t in tasks]
        model = loaded.model(checkpoint, batch[0][0])
        outputs = logits_of(model.model(model.placed(torch.cat(parts)))).cpu()
        for (task, row), output in zip(batch, outputs, strict=True):
            logits.setdefault(task, {})[row] = output
    return Shard({str(t): torch.stack([x[row] for row in sorted(x)]) for t, x in logits.items()})
