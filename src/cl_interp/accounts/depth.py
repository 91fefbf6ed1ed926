"""The account at every block, which says in which layer a task was lost.

It needs no stored activations. Both checkpoints run once on a sample of the task's images, and the
causes are read off at the loss of the whole test set, which the recorded logits give.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cl_interp.accounts.account import Batch, scores_of
from cl_interp.accounts.pair import Pair, PairId
from cl_interp.data.examples import IMAGE
from cl_interp.devices import Team
from cl_interp.errors import InputError
from cl_interp.features.account import Account, decompose, estimates
from cl_interp.features.regression import MOST_AXES
from cl_interp.keys import code_key, key_of
from cl_interp.loading.loaded_study import LoadedStudy, require_loaded
from cl_interp.memory import is_out_of_memory, tolerating
from cl_interp.metrics import Metric
from cl_interp.models.depth import depth_sites, is_block
from cl_interp.models.model import SiteInfo
from cl_interp.models.running import autocast
from cl_interp.models.sites import FEATURES
from cl_interp.progress import progress
from cl_interp.store.shards import Shard
from cl_interp.store.site import Site
from cl_interp.store.store import Store
from cl_interp.study.layout import Split

HALF_WIDTH = 0.05
"""The 95% interval that the sample would give the loss within the task, in the metric's units."""
FEWEST, MOST = 64, 512
"""The limits on the number of test images."""
IMAGES_PER_UNIT, FEWEST_FITTED, MOST_FITTED = 4, 512, 2048
"""The training images for the maps. A class token's map has only one row from each."""


class Block(Site):
    """A site that the store does not hold. Its outliers are those of "features"."""

    def __init__(self, features: Site, name: str, info: SiteInfo) -> None:
        super().__init__(features.store, name, features.loaded)
        self._info, self._features = info, features

    @property
    def info(self) -> SiteInfo:
        """Its positions, width and grid, which are the same at both checkpoints."""
        return self._info

    def width(self, checkpoint: int) -> int:
        """Its number of units."""
        return self._info.width

    def inliers(self, task: int, split: Split) -> Tensor:
        """The images that are outliers at no checkpoint."""
        return self._features.inliers(task, split)


@dataclass(frozen=True)
class BlockPair(Pair):
    """A pair that reads no checkpoint between its ends."""

    compared_images = 8

    @property
    def span(self) -> Sequence[int]:
        """The two checkpoints."""
        return self.ends


def depth_accounts(
    store: Store, loaded: LoadedStudy | None, metric: Metric, team: Team
) -> pd.DataFrame:
    """A row for each pair of checkpoints and each block that is not among the study's own sites,
    from shallow to deep. Without the models, only what an earlier run has stored."""
    manifest, features = store.manifest, Site(store, FEATURES, loaded)
    wanted = manifest.pairs if manifest.depth and manifest.kind == IMAGE else []
    pairs = [Pair(features, *ends, metric) for ends in wanted]
    shared = manifest.studied, manifest.precision, code_key(__name__)
    keys = [key_of(x.key, [manifest.checkpoints[s].key for s in x.ends], shared) for x in pairs]
    jobs = team.share(list(zip(pairs, keys, strict=True))) if loaded else []
    for pair, key in progress(jobs, "Tracing the loss through the blocks", "pairs"):
        store.shards.cached(key, partial(_measure, pair))
    team.wait()
    rows = [
        row for key in keys if key in store.shards for row in store.shards.read(key).meta["rows"]
    ]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=list(PairId._fields))


def sample_size(losses: Tensor) -> int:
    """How many test images give a mean of such losses the interval `HALF_WIDTH`."""
    spread = float(losses.std(correction=0))
    return min(max(math.ceil((1.96 * spread / HALF_WIDTH) ** 2), FEWEST), MOST)


def _measure(whole: Pair) -> Shard:
    """Nobody asked for these accounts by name, so a model that does not allow them goes without."""
    try:
        pairs = [BlockPair(x, *whole.ends, whole.metric) for x in _blocks(whole)]
        pairs = [pair for pair in pairs if pair.readouts]
        return Shard(meta={"rows": _accounts(whole, pairs) if pairs else []})
    except (InputError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        logging.getLogger(__name__).warning(
            "Task %d gets no account by block: %s", whole.task, error
        )
        return Shard(meta={"rows": []})


def _blocks(pair: Pair) -> list[Block]:
    """The blocks that have the same shape at both checkpoints, and that nothing bypasses."""
    models = [require_loaded(pair.site.loaded).model(s, pair.task) for s in pair.ends]
    names, found = list[str](), []
    with tolerating(InputError):
        names = [x for x in depth_sites(models[0]) if is_block(models[0], x)]
    for name in (x for x in names if x not in pair.store.manifest.studied):
        with tolerating(InputError):
            first, second = (model.site_info(name) for model in models)
            if first == second and first.cuts and first.width <= MOST_AXES:
                found.append(Block(pair.site, name, first))
    return found


def _accounts(whole: Pair, pairs: Sequence[Pair]) -> list[dict[str, Any]]:
    store, site, task, targets = whole.store, whole.site, whole.task, whole.targets("test")
    before, after = (
        whole.scores(store.logits(s, task, "test").to(store.device), targets, s) for s in whole.ends
    )
    overall, within = before - after
    totals = {"lost": overall, "competition": overall - within, "within": within}
    known = estimates(totals, store.seed)
    total = known.pop("within")

    test = site.in_random_order(task, "test", torch.arange(len(targets)))
    test = test[: sample_size(within)].sort().values
    fitted = IMAGES_PER_UNIT * max(pair.site.info.width for pair in pairs)
    train = site.choose(task, "train", min(max(fitted, FEWEST_FITTED), MOST_FITTED))
    scores = scores_of(pairs, partial(_read, pairs), train, test, test, sampled=True)

    rows = []
    for pair, found in zip(pairs, scores, strict=True):
        sampled = total if len(test) < len(targets) else None
        causes = decompose(replace(found, overall=found.within), store.seed, total=sampled)
        account: Account = replace(causes, **known)
        rows.append(pair.id._asdict() | account.columns() | {"images": len(test)})
    return rows


def _read(pairs: Sequence[Pair], split: Split, images: Tensor) -> Iterator[Batch]:
    """Every block's activations from one pass of each checkpoint."""
    first, names = pairs[0], [pair.site.name for pair in pairs]
    loaded = require_loaded(first.site.loaded)
    models = {s: loaded.model(s, first.task) for s in first.ends}
    for rows in images.split(models[first.after].batch_size):
        inputs = loaded.read(first.task, split, rows.tolist()).inputs
        with autocast(first.store.device, first.store.manifest.precision):
            found = {s: model.run(inputs, names)[1] for s, model in models.items()}
        yield rows, [{s: found[s][name].float() for s in models} for name in names]
