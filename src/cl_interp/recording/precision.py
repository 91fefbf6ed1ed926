"""The precision in which a study is recorded."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from cl_interp.errors import InputError
from cl_interp.keys import code_key, key_of
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.memory import tolerating
from cl_interp.models.model import Model, Outputs
from cl_interp.models.running import FULL, autocast
from cl_interp.models.sites import FEATURES
from cl_interp.store.shards import Shard, Shards
from cl_interp.validation.dry_run import DryRun

HALF = "float16"
"""Three more bits than bfloat16, at the same speed. A batch that overflows is run again in full."""
ERROR, FLIPPED = 0.01, 0.005
"""Half precision may move the activations by this share of their spread across images, at each
checkpoint. It may change this share of all checkpoints' predictions: one's sample is so small that
two near ties would rule it out."""


def chosen_precision(loaded: LoadedStudy, dry_runs: Mapping[int, DryRun], shards: Shards) -> str:
    """The study's own; or else, on a GPU, float16 if it is faithful."""
    study = loaded.study
    if study.layout.vocabulary and study.precision not in ("auto", FULL):
        raise InputError(
            "A language model runs in the precision that it was saved in. Leave out `precision`."
        )
    if study.precision != "auto":
        return study.precision
    if loaded.device.type != "cuda" or study.layout.vocabulary:
        return FULL

    def check(id: int, task: int) -> Shard:
        inputs, sites = loaded.sample(task).inputs, dry_runs[id].sites
        choices = study.layout.choices(task, task)
        share = flipped_share(loaded.model(id, task), inputs, sites, choices)
        return Shard(meta={"flipped": share})

    flipped = 0.0
    for id, found in dry_runs.items():
        key = key_of(found.info.key, found.logits, list(found.sites), code_key(__name__))
        checked = shards.cached(key, partial(check, id, max(found.info.task or 0, 0)))
        flipped += checked.meta["flipped"] / len(dry_runs)
        if flipped > FLIPPED:
            return FULL
    return HALF


@torch.no_grad()
def flipped_share(
    model: Model, inputs: Tensor, sites: Iterable[str], choices: Tensor, precision: str = HALF
) -> float:
    """The share of a model's predictions among `choices` that half precision changes; infinite if
    it fails, or moves the activations by more than `ERROR`."""
    sites, flipped = list(sites), 0
    error, spread = torch.zeros(2, len(sites), device=model.device)
    for batch in inputs.split(max(model.batch_size, 8)):
        (logits, full), found = model.run(batch, sites), None
        with tolerating(RuntimeError), autocast(model.device, precision):
            found = model.run(batch, sites)
        if found is None:
            return torch.inf
        allowed = choices[choices < logits.shape[1]]
        flipped += int((logits[:, allowed].argmax(1) != found[0][:, allowed].argmax(1)).sum())
        error += torch.stack([(found[1][x] - full[x]).square().sum() for x in sites])
        spread += torch.stack([(full[x] - full[x].mean(0)).square().sum() for x in sites])
    return flipped / len(inputs) if (error <= ERROR**2 * spread).all() else torch.inf


def run_reduced(model: Model, precision: str, run: Callable[[], Outputs]) -> Outputs:
    """`run` under autocast, with the activations rounded as the store holds them. The logits follow
    in float32 from the rounded features, so that every account adds up exactly."""
    if precision == FULL:
        return run()
    with autocast(model.device, precision):
        logits, cache = run()
    cache = {site: h.half().float() for site, h in cache.items()}
    if not torch.stack([h.sum() for h in cache.values()]).isfinite().all():
        return run()
    readout = model.head or model.readout(FEATURES)
    return readout(cache[FEATURES]) if readout else logits, cache


def for_storage(values: Tensor, precision: str) -> Tensor:
    """Activations in float16, if the study is in half precision and they fit."""
    half = values.half() if precision != FULL else None
    return half if half is not None and half.isfinite().all() else values.float()
