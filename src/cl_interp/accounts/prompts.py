"""Was the wrong prompt chosen, or the right one overwritten?

From the later checkpoint, first give each image the earlier one's choice of prompts, and then the
earlier prompts themselves. What is still lost after both is the head's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from cl_interp.accounts.pair import Pair
from cl_interp.features.account import Estimate, estimates
from cl_interp.keys import code_key, key_of
from cl_interp.loading.loaded_study import require_loaded
from cl_interp.models.sites import FEATURES
from cl_interp.store.manifest import LOGITS
from cl_interp.store.shards import Shard
from cl_interp.store.site import Site

_ROUNDING = 1e-3


@dataclass(frozen=True)
class PromptAccount:
    """The first three fields sum to the score lost."""

    choice: Estimate
    """Lost because images now get other prompts."""
    overwriting: Estimate
    """Lost because the prompts that they used to get, or other weights of the backbone, changed."""
    head: Estimate
    """Lost with the earlier features themselves: to the head, and to the new classes."""
    switched: float
    """The share of the images whose choice changed."""


_STORED = TypeAdapter(PromptAccount)


def prompt_account(pair: Pair) -> PromptAccount | None:
    """None unless the models choose among prompts, or if that is still to be measured and they are
    not at hand."""
    store, task = pair.store, pair.task
    keys = [store.manifest.checkpoints[s].prompt_keys for s in pair.ends]
    if not all(keys) or store.width(pair.before) != store.width(pair.after):
        return None
    seen = [store.stored(task, "test", LOGITS, s) for s in pair.ends]
    choices = [pair.choices(s) for s in pair.ends]
    key = key_of(
        seen, keys, choices, pair.targets("test"), store.seed, pair.metric, code_key(__name__)
    )
    if key not in store.shards and pair.site.loaded is None:
        return None
    return _STORED.validate_python(store.shards.cached(key, partial(_measure, pair, keys[0])).meta)


@torch.no_grad()
def _measure(pair: Pair, keys: list[str]) -> Shard:
    store, task, loaded = pair.store, pair.task, require_loaded(pair.site.loaded)
    earlier, later = (loaded.model(s, task) for s in pair.ends)
    old, new = (store.activations(s, task, "test").to(store.device) for s in pair.ends)
    with _weights_of(later.model, earlier.model, apart_from=keys):
        batches = torch.arange(len(old)).split(earlier.batch_size)
        inputs = (loaded.read(task, "test", rows.tolist()).inputs for rows in batches)
        rechosen = torch.cat([earlier.upto(FEATURES)(x)[:, 0] for x in inputs])
    readout = Site(store, FEATURES, loaded).own_readout(pair.after, task)
    assert readout is not None  # "features" always cuts the network
    targets = pair.targets("test")

    def score(features: Tensor) -> Tensor:
        return pair.metric.score(readout(features[:, None]), targets, pair.choices(pair.after))

    def real(checkpoint: int) -> Tensor:
        logits = store.logits(checkpoint, task, "test").to(store.device)
        return pair.metric.score(logits, targets, pair.choices(checkpoint))

    def differ(first: Tensor, second: Tensor) -> Tensor:
        return (first - second).norm(dim=1) > _ROUNDING * second.norm(dim=1)

    with_choice = torch.where(differ(rechosen, new), score(rechosen), real(pair.after))
    with_prompts = torch.where(differ(old, rechosen), score(old), with_choice)
    parts = {
        "choice": with_choice - real(pair.after),
        "overwriting": with_prompts - with_choice,
        "head": real(pair.before) - with_prompts,
    }
    switched = float(differ(rechosen, new).double().mean())
    found = PromptAccount(**estimates(parts, store.seed), switched=switched)
    return Shard(meta=_STORED.dump_python(found))


@contextmanager
def _weights_of(source: nn.Module, model: nn.Module, apart_from: list[str]) -> Iterator[None]:
    """Lend `model` the weights of `source`. It keeps its counters, and the size of a pool that has
    grown since."""
    theirs, lent = source.state_dict(), []
    try:
        for name, own in model.state_dict(keep_vars=True).items():
            other = theirs.get(name)
            if name in apart_from or not isinstance(other, Tensor) or not other.is_floating_point():
                continue
            if other.ndim == own.ndim and all(map(int.__ge__, other.shape, own.shape)):
                lent.append((own, own.data))
                own.data = other[tuple(map(slice, own.shape))]
        yield
    finally:
        for own, original in reversed(lent):
            own.data = original
