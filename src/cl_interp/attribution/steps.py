"""The account and the features at each checkpoint within the tasks, in the order of training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

import crosscoders
from cl_interp.accounts.account import account_of
from cl_interp.accounts.pair import Pair
from cl_interp.devices import Team
from cl_interp.dictionaries.batches import Batches
from cl_interp.dictionaries.stage import load_dictionary
from cl_interp.features import geometry
from cl_interp.keys import code_key, key_of
from cl_interp.progress import progress
from cl_interp.store.findings import Findings
from cl_interp.store.shards import Shard
from cl_interp.store.site import Site

ROWS = 2**15


def step_accounts(pairs: Sequence[Pair], team: Team) -> pd.DataFrame:
    """For each pair at the deepest site that has accounts: a row for each `checkpoint` after its
    earlier one, up to its later one. Empty unless some of those lie within a task."""
    pairs = [pair for pair in pairs if pair.site.info.cuts]
    steps = [
        (pair, replace(pair, after=checkpoint))
        for pair in pairs
        if pair.site is pairs[-1].site and pair.after == pair.store.manifest.later(pair.task)
        for checkpoint in _between(pair)
    ]
    keys = [key_of(step.key, code_key(__name__)) for _, step in steps]
    for (_, step), key in progress(
        team.share(list(zip(steps, keys, strict=True))), "Following the steps", "accounts"
    ):
        step.store.shards.cached(key, partial(_account, step))
    team.wait()
    return pd.DataFrame(
        pair.id._asdict() | {"checkpoint": step.after} | found
        for (pair, step), key in zip(steps, keys, strict=True)
        if (found := pair.store.shards.read(key).meta)
    )


def _between(pair: Pair) -> list[int]:
    layout = pair.store.layout
    found = [s for s in pair.store.manifest.in_order if pair.task < layout.task_of(s) <= pair.after]
    return found if set(found) - set(layout.tasks) else []


def _account(pair: Pair) -> Shard:
    pair = replace(pair)  # A fresh one, whose readouts do not keep models in memory afterwards.
    return Shard(meta=account_of(pair)[0].columns()) if pair.readouts else Shard()


def feature_steps(sites: Sequence[Site], dictionaries: Mapping[str, str]) -> pd.DataFrame:
    """A row for each site, feature and checkpoint, with its `strength` as a share of its greatest.
    Empty unless some checkpoints lie within a task."""
    parts = []
    for site in sites:
        store, order = site.store, site.store.manifest.in_order
        if len(order) > len(store.layout.tasks):
            stored = [
                store.stored(t, "train", site.name, s) for t in store.layout.tasks for s in order
            ]
            key = key_of(dictionaries[site.name], stored, order, code_key(__name__))
            shard = store.shards.cached(key, partial(_strengths, site, dictionaries[site.name]))
            parts.append(Findings.from_shard(shard).tables["steps"].assign(site=site.name))
    columns = ["site", "feature", "checkpoint", "strength"]
    return pd.concat(parts, ignore_index=True)[columns] if parts else pd.DataFrame(columns=columns)


def _strengths(site: Site, key: str) -> Shard:
    """The features' values come from the tasks' last checkpoints, and each other checkpoint's
    directions by least squares, as theirs do."""
    dictionary, order = load_dictionary(site, key), site.store.manifest.in_order
    images = site.select(site.store.layout.tasks, "train", ROWS)
    live, lengths = dictionary.scale.nonzero()[:, 0], []
    latents = Batches(site, "train", images, dictionary.offsets).latents(dictionary.encoder)
    latents = latents.index_select(1, live).coalesce()
    for checkpoint in order if len(live) else ():
        stored = site.stored(checkpoint, "train", images)
        rows = (
            stored.values
            - dictionary.offsets[site.store.layout.task_of(checkpoint)][stored.positions]
        ).flatten(0, 1)
        blocks = torch.arange(len(rows), device=rows.device).split(4096)
        directions, _ = crosscoders.least_squares(
            (latents.index_select(0, x).to_dense(), rows[x]) for x in blocks
        )
        scale = Pair(site, 0, checkpoint).coordinates[checkpoint].scale
        lengths.append(geometry.strength(directions).cpu() / scale)
    table = pd.DataFrame(columns=["feature", "checkpoint", "strength"])
    if lengths:
        strength = torch.stack(lengths, 1)
        strength = strength / strength.amax(1, keepdim=True).clamp_min(1e-30)
        index = pd.MultiIndex.from_product([live.tolist(), order], names=table.columns[:2])
        table = pd.DataFrame({"strength": strength.flatten().numpy()}, index).reset_index()
    return Findings({"steps": table}).to_shard()
