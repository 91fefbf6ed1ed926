"""How much accuracy comes back when only BatchNorm's statistics are estimated anew."""

import copy
import math
from functools import partial

import torch
from torch import Tensor, nn

from cl_interp.accounts.pair import Pair
from cl_interp.data.sampling import shuffled
from cl_interp.keys import code_key, key_of
from cl_interp.loading.loaded_study import require_loaded
from cl_interp.models.outputs import logits_of
from cl_interp.models.sites import FEATURES
from cl_interp.store.manifest import LOGITS
from cl_interp.store.shards import Shard
from cl_interp.store.site import Site
from cl_interp.study.layout import SPLITS, Split

IMAGES, BATCH = 2048, 128


def reestimated_score(pair: Pair) -> float:
    """The later checkpoint's score with statistics from the old task's training images. NaN if
    it has no BatchNorm, or if that is still to be found out and the models are not at hand."""
    if pair.text:
        return math.nan
    store, task = pair.store, pair.task
    seen = [store.stored(task, split, LOGITS, pair.after) for split in SPLITS]
    choices, targets = store.layout.choices(task, pair.after), store.rows(task, "test").targets
    key = key_of(seen, choices, targets, store.seed, pair.metric, code_key(__name__))
    if key not in store.shards and pair.site.loaded is None:
        return math.nan
    shard = store.shards.cached(key, lambda: Shard(meta={"score": _measure(pair)}))
    return shard.meta["score"]


def _norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    kind = nn.modules.batchnorm._BatchNorm
    return [m for m in model.modules() if isinstance(m, kind) and m.track_running_stats]


@torch.no_grad()
def _measure(pair: Pair) -> float:
    store, task, loaded = pair.store, pair.task, require_loaded(pair.site.loaded)
    model = loaded.model(pair.after, task)
    if not _norms(model.model):
        return math.nan
    module = copy.deepcopy(model.model)

    def run(split: Split, rows: Tensor) -> Tensor:
        return logits_of(module(model.placed(loaded.read(task, split, rows.tolist()).inputs))).cpu()

    for norm in _norms(module):
        if isinstance(norm, nn.SyncBatchNorm):  # It would wait for, or pool with, other processes.
            norm.forward = partial(nn.modules.batchnorm._BatchNorm.forward, norm)  # type: ignore[method-assign]
        norm.reset_running_stats()
        norm.train()
        norm.momentum = None  # an even mean over batches
    images = Site(store, FEATURES).choose(task, "train", IMAGES)
    images = images[shuffled(len(images), store.seed)]
    for rows in images.tensor_split(math.ceil(len(images) / BATCH)):
        run("train", rows)
    module.eval()
    targets, choices = store.rows(task, "test").targets, store.layout.choices(task, pair.after)
    logits = torch.cat(
        [
            run("test", rows)
            for rows in torch.arange(len(targets)).split(1 if model.per_image else BATCH)
        ]
    )
    return float(pair.metric.score(logits, targets, choices).double().mean())
