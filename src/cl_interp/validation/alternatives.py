"""Checks that no other reading of the study fits the checkpoints far better."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import torch

from cl_interp.data.examples import Examples
from cl_interp.errors import InputError
from cl_interp.keys import key_of
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.memory import tolerating
from cl_interp.metrics import ACCURACY
from cl_interp.store.shards import Shard, Shards
from cl_interp.store.store import Store
from cl_interp.validation.dry_run import DryRun
from cl_interp.validation.rebuild import CLEARLY_BETTER


def check_preprocessing(loaded: LoadedStudy, shards: Shards, first: DryRun) -> None:
    """Where the study leaves preprocessing to a default, try the first checkpoint on others."""
    layout, rows = loaded.study.layout, loaded.sample_rows(0)

    def accuracy(logits: torch.Tensor) -> float:
        return float(
            ACCURACY.score(logits, layout.targets(first.labels), layout.choices(0, 0)).mean()
        )

    @torch.no_grad()
    def run(examples: Examples) -> Shard:
        model = loaded.model(0)
        with tolerating(RuntimeError, AssertionError, ValueError):  # It may need its own size.
            batches = examples.read(rows).inputs.split(model.batch_size)
            return Shard({"logits": torch.cat([model.logits(x) for x in batches])})
        return Shard({"logits": first.logits})

    given = accuracy(first.logits)
    if (needed := given + _beyond_doubt(len(rows))) >= 1:
        return
    scores = {}
    for name, other in loaded.study.examples(0, "test").alternatives().items():
        shard = shards.cached(key_of(first.info.key, other.key(rows), name), partial(run, other))
        scores[name] = accuracy(shard.tensors["logits"])
    if scores and scores[best := max(scores, key=scores.__getitem__)] > needed:
        raise InputError(
            f"{first.info.name} scores {given:.0%} on task 0 with the default preprocessing, but "
            f"{scores[best]:.0%} on images {best}. {loaded.study.preprocessing} Under [data], "
            "give the `mean`, `std` and `size` that it was tested with."
        )


def check_distinct(store: Store) -> None:
    """Refuse one model that is given for two tasks, unless it does about as well on both, as a
    model that is never trained does."""
    checkpoints = store.manifest.checkpoints
    for earlier, later in pairwise(store.layout.tasks):
        if checkpoints[earlier].key != checkpoints[later].key:
            continue
        scores = [_score(store, later, task, task) for task in (earlier, later)]
        if abs(scores[0] - scores[1]) > _beyond_doubt(len(store.rows(earlier, "test"))):
            raise InputError(
                f"{checkpoints[earlier].name} and {checkpoints[later].name} are identical, and "
                f"score {scores[0]:.0%} on task {earlier} and {scores[1]:.0%} on task {later}. "
                "Give the model as it was after each task: a `copy.deepcopy` of it, or a file of "
                "its own. If it really did not change, set check = false."
            )


def check_order(store: Store, failing: Sequence[int]) -> None:
    """Stop if a checkpoint that fails on its own task belongs to another; otherwise only warn,
    since it may truly be damaged."""
    score = cache(partial(_score, store))
    for task in failing:
        name, own = store.manifest.checkpoints[task].name, score(task, task, task)
        said = f"{name} scores {own:.0%} among the classes of task {task}, its own"
        signs = _signs_of_disorder(store, score, task, failing)
        best = max(signs, key=signs.__getitem__, default="")
        if signs.get(best, 0) > own + _beyond_doubt(len(store.rows(task, "test"))):
            raise InputError(
                f"{said}, but {best} {signs[best]:.0%}. List `tasks` and `checkpoints` in the "
                "order of training, or, if they are, set check = false."
            )
        warnings.warn(f"{said}. Check that it is the right file.", stacklevel=1)


def _signs_of_disorder(
    store: Store, score: Callable[[int, int, int], float], task: int, failing: Sequence[int]
) -> dict[str, float]:
    """Evidence that a failing checkpoint belongs to another task: a high accuracy where a study in
    the right order would have a low one. Each is keyed by the words that describe it."""
    tasks, signs = store.layout.tasks, {}
    before = {earlier: score(earlier, task, task) for earlier in tasks[:task]}
    # A damaged copy of a model that always knew every task shows neither of these.
    learned_early = any(known > before[0] + CLEARLY_BETTER for known in before.values())
    forgot_less = any(score(task, old, old) > score(old, old, old) for old in before)
    if learned_early or forgot_less:
        for earlier, known in before.items():
            signs[f"the earlier {store.manifest.checkpoints[earlier].name} scores"] = known
    learned = max(score(other, other, other) for other in tasks) - CLEARLY_BETTER
    for later in tasks[task + 1 :]:
        for outputs_of in (task, later) if later in failing else (task,):
            if (known := score(task, later, outputs_of)) > learned:
                signs[f"on the images of task {later} it scores"] = known
    return signs


def _score(store: Store, checkpoint: int, task: int, outputs_of: int) -> float:
    """Accuracy among one task's classes, read from the outputs of that task or of another."""
    logits, targets = store.logits(checkpoint, task, "test"), store.rows(task, "test").targets
    own, read = store.layout.columns(task), store.layout.columns(outputs_of)
    if len(read) != len(own) or read.max() >= logits.shape[1]:
        return 0.0
    return float((own[logits[:, read].argmax(1)] == targets).float().mean())


def _beyond_doubt(images: int) -> float:
    """A gain in accuracy that matters, and that a sample of this size hardly gives by luck."""
    return CLEARLY_BETTER + 1.5 / images**0.5
