"""Checks that no other reading of the study fits the checkpoints far better."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from cl_interp.data.examples import Examples
from cl_interp.errors import InputError
from cl_interp.keys import key_of
from cl_interp.store.context import Context
from cl_interp.store.rebuild import CLEARLY_BETTER
from cl_interp.store.shards import Shard, Shards
from cl_interp.store.sources import Sources
from cl_interp.store.survey import Survey


def check_preprocessing(sources: Sources, shards: Shards, first: Survey) -> None:
    """Where the study leaves preprocessing to a default, try the first checkpoint on others."""
    layout, rows = sources.study.layout, sources.sample_rows(0)

    def accuracy(logits: torch.Tensor) -> float:
        return float((layout.predict(logits, 0, 0) == layout.targets(first.labels)).float().mean())

    @torch.no_grad()
    def run(examples: Examples) -> Shard:
        network = sources.network(0)
        try:
            batches = examples.read(rows).inputs.split(network.batch_size)
            return Shard({"logits": torch.cat([network.logits(x) for x in batches])})
        except (InputError, RuntimeError, AssertionError, ValueError):  # it needs its own size
            return Shard({"logits": first.logits})

    given = accuracy(first.logits)
    if (needed := given + _beyond_doubt(len(rows))) >= 1:
        return
    scores = {}
    for name, other in sources.study.examples(0, "test").alternatives().items():
        shard = shards.cached(key_of(first.info.key, other.key(rows), name), partial(run, other))
        scores[name] = accuracy(shard.tensors["logits"])
    if scores and scores[best := max(scores, key=scores.__getitem__)] > needed:
        raise InputError(
            f"{first.info.name} scores {given:.0%} on task 0 with the default preprocessing, but "
            f"{scores[best]:.0%} on images {best}. {sources.study.preprocessing} Under [data], "
            "give the `mean`, `std` and `size` that it was tested with."
        )


def check_order(context: Context, doubtful: Sequence[int]) -> None:
    """Stop if a checkpoint that fails on its own task belongs to another; otherwise only warn,
    since it may truly be damaged."""
    score = cache(partial(_score, context))
    for task in doubtful:
        name, own = context.manifest.checkpoints[task].name, score(task, task, task)
        said = f"{name} scores {own:.0%} among the classes of task {task}, its own"
        signs = _signs_of_disorder(context, score, task, doubtful)
        best = max(signs, key=signs.__getitem__, default="")
        if signs.get(best, 0) > own + _beyond_doubt(len(context.rows(task, "test"))):
            raise InputError(
                f"{said}, but {best} {signs[best]:.0%}. List `tasks` and `checkpoints` in the "
                "order of training, or, if they are, set check = false."
            )
        warnings.warn(f"{said}. Check that it is the right file.", stacklevel=1)


def _signs_of_disorder(
    context: Context, score: Callable[[int, int, int], float], task: int, doubtful: Sequence[int]
) -> dict[str, float]:
    """Accuracies that would be low if the checkpoint were in its place, each after its meaning."""
    tasks, signs = context.layout.tasks, {}
    before = {earlier: score(earlier, task, task) for earlier in tasks[:task]}
    # A damaged copy of a model that always knew every task shows neither of these.
    learned_early = any(known > before[0] + CLEARLY_BETTER for known in before.values())
    forgot_less = any(score(task, old, old) > score(old, old, old) for old in before)
    if learned_early or forgot_less:
        for earlier, known in before.items():
            signs[f"the earlier {context.manifest.checkpoints[earlier].name} scores"] = known
    learned = max(score(other, other, other) for other in tasks) - CLEARLY_BETTER
    for later in tasks[task + 1 :]:
        for outputs_of in (task, later) if later in doubtful else (task,):
            if (known := score(task, later, outputs_of)) > learned:
                signs[f"on the images of task {later} it scores"] = known
    return signs


def _score(context: Context, checkpoint: int, task: int, outputs_of: int) -> float:
    """Accuracy among one task's classes, read from the outputs of that task or of another."""
    logits, targets = context.logits(checkpoint, task, "test"), context.rows(task, "test").targets
    own, read = context.layout.columns(task), context.layout.columns(outputs_of)
    if len(read) != len(own) or read.max() >= logits.shape[1]:
        return 0.0
    return float((own[logits[:, read].argmax(1)] == targets).float().mean())


def _beyond_doubt(images: int) -> float:
    """A gain in accuracy that matters, and that a sample of this size hardly gives by luck."""
    return CLEARLY_BETTER + 1.5 / images**0.5
