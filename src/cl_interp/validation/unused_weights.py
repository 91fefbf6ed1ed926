"""Weights that training changed and that change no output: the model was rebuilt without the
state that brings them in, such as a task counter or a list of task sizes."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from cl_interp.checkpoints.names import is_head_or_copy, is_matched, listing, outside_blocks
from cl_interp.errors import InputError
from cl_interp.keys import code_key, key_of
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.memory import tolerating
from cl_interp.models.model import Model
from cl_interp.store.shards import Shard, Shards
from cl_interp.validation.dry_run import DryRun

_IMAGES = 4
_TRAINING_ONLY = re.compile("projector|projection_head|predictor|decoder|loss|criterion|mask_token")


def check_weights_matter(loaded: LoadedStudy, shards: Shards, dry_runs: list[DryRun]) -> None:
    """Refuse a checkpoint from a file in which all that changed in some part has no effect."""
    for task in loaded.study.layout.tasks[1:]:
        checkpoint = loaded.study.checkpoint(task)
        if not checkpoint.is_rebuilt:
            continue

        def find(task: int = task) -> Shard:
            inputs = loaded.sample(task).inputs
            return Shard(
                meta={"unused": _unused(loaded.model(task), loaded.model(task - 1), inputs)}
            )

        key = key_of([x.info.key for x in dry_runs[task - 1 : task + 1]], code_key(__name__))
        unused = shards.cached(key, find).meta["unused"]
        if unused := [name for name in unused if not is_matched(name, checkpoint.ignore)]:
            raise InputError(
                f"{checkpoint.name}: training changed {listing(unused)}, but those changes have no "
                "effect on the logits. The model probably needs state that no state dict holds, "
                "such as a task counter or the tasks' sizes: set it in a factory that takes "
                "`task`. If these weights serve only in training, list them under [model] "
                "`ignore`."
            )


def _unused(model: Model, earlier: Model, inputs: Tensor) -> list[str]:
    """A zero gradient marks the suspects. A weight may still act through a choice, as a prompt's
    key does, so each part's suspects are then replaced by noise."""
    before, weights = dict(earlier.model.named_parameters()), dict(model.model.named_parameters())
    changed = {}
    for name, weight in weights.items():
        old = before.get(name)
        if old is None or old.shape != weight.shape:
            mask = torch.ones_like(weight, dtype=torch.bool)
        else:
            mask = weight != old
        aside = is_head_or_copy(name) or _TRAINING_ONLY.search(outside_blocks(name))
        if mask.any() and weight.is_floating_point() and not aside:
            changed[name] = mask
    gradients = _gradients(model, {name: weights[name] for name in changed}, inputs[:_IMAGES])
    parts: dict[str, list[str]] = {}
    for name, mask in changed.items():
        if name not in gradients or not gradients[name][mask].any():
            parts.setdefault(".".join(name.split(".")[:2]), []).append(name)
    return [
        name
        for names in parts.values()
        if not _matter(model, [(weights[name], changed[name]) for name in names], inputs)
        for name in names
    ]


def _gradients(model: Model, weights: dict[str, Tensor], inputs: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    try:
        with tolerating(RuntimeError, ValueError), torch.enable_grad():
            leaves = [weight.requires_grad_() for weight in weights.values()]
            total = model.logits(inputs).nan_to_num(neginf=0).sin().sum()
            slopes = torch.autograd.grad(total, leaves, allow_unused=True)
            found = {name: x for name, x in zip(weights, slopes, strict=True) if x is not None}
    finally:
        model.model.requires_grad_(False)
    return found


@torch.no_grad()
def _matter(model: Model, entries: list[tuple[Tensor, Tensor]], inputs: Tensor) -> bool:
    """Whether noise in the masked entries of these weights changes any logit."""
    originals, noise = [weight.data for weight, _ in entries], torch.Generator().manual_seed(0)
    noisy = [
        weight
        + mask * (1 + weight.abs().max()) * torch.randn(weight.shape, generator=noise).to(weight)
        for weight, mask in entries
    ]

    def logits(values: Iterable[Tensor], batch: Tensor) -> Tensor:
        for (weight, _), value in zip(entries, values, strict=True):
            weight.data = value
        return model.logits(batch)

    try:
        batches = inputs.split(min(model.batch_size, 32))
        return any(not torch.equal(logits(noisy, x), logits(originals, x)) for x in batches)
    finally:
        for (weight, _), original in zip(entries, originals, strict=True):
            weight.data = original
