"""How much accuracy comes back when only BatchNorm's statistics are estimated anew."""

import copy
import math
from pathlib import Path

import torch
from torch import nn

from cl_interp.accounts.pair import Pair
from cl_interp.data.sampling import shuffled
from cl_interp.keys import file_key, key_of
from cl_interp.models.network import Network
from cl_interp.models.outputs import logits_of
from cl_interp.models.sites import FEATURES
from cl_interp.store.manifest import LOGITS
from cl_interp.store.shards import Shard
from cl_interp.store.site import Site
from cl_interp.study.layout import SPLITS

IMAGES, BATCH = 2048, 128


def reestimated_accuracy(pair: Pair) -> float:
    """The later checkpoint's accuracy with statistics from the old task's training images. NaN if
    it has no BatchNorm, or if that is still to be found out and the models are not at hand."""
    context, task = pair.context, pair.task
    seen = [context.stored(task, split, LOGITS, pair.after) for split in SPLITS]
    choices, targets = context.layout.choices(task, pair.after), context.rows(task, "test").targets
    key = key_of("batchnorm", seen, choices, targets, context.seed, file_key(Path(__file__)))
    if key not in context.shards and context.sources is None:
        return math.nan
    shard = context.shards.cached(key, lambda: Shard(meta={"accuracy": _measure(pair)}))
    return shard.meta["accuracy"]


def _norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    kind = nn.modules.batchnorm._BatchNorm
    return [m for m in model.modules() if isinstance(m, kind) and m.track_running_stats]


@torch.no_grad()
def _measure(pair: Pair) -> float:
    context, task = pair.context, pair.task
    network: Network = context.network(pair.after)
    if not _norms(network.model):
        return math.nan
    model = copy.deepcopy(network.model)
    for norm in _norms(model):
        norm.reset_running_stats()
        norm.train().momentum = None  # an even mean over batches
    images = Site(context, FEATURES).choose(task, "train", IMAGES)
    images = images[shuffled(len(images), context.seed)]
    for rows in images.tensor_split(math.ceil(len(images) / BATCH)):
        model(network.placed(context.inputs(task, "train", rows.tolist())))
    model.eval()
    test = context.rows(task, "test")
    batches = (
        context.inputs(task, "test", rows.tolist()) for rows in torch.arange(len(test)).split(BATCH)
    )
    logits = torch.cat([logits_of(model(network.placed(x))).cpu() for x in batches])
    return float((context.layout.predict(logits, task, pair.after) == test.targets).double().mean())
