"""Making a run's catalogue, and keeping it in the store."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import pandas as pd
import torch

from cl_interp.accounts.pair import PairId
from cl_interp.attribution.stage import PairFeatures, load_on_images, observe_alone
from cl_interp.attribution.steps import feature_steps
from cl_interp.attribution.top_examples import has_heat_maps, heat_maps
from cl_interp.catalogue import classes, history, images, tokens
from cl_interp.catalogue.entries import entry_table, largest
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.stage import load_dictionary
from cl_interp.keys import code_key, key_of
from cl_interp.metrics import Metric
from cl_interp.progress import progress
from cl_interp.store.findings import Findings
from cl_interp.store.site import Site
from cl_interp.store.store import Store

HEAT_BYTES, MOST_HEAT_MAPS = 2_000_000, 4

Observed = dict[str, dict[int, str]]
"""By site and task, the key for `load_on_images`."""


@dataclass(frozen=True)
class Catalogue:
    """Tables for the views of single things. The first six begin with `site` and `feature`."""

    features: pd.DataFrame
    """Each one's `name`, `stability`, `frequency` on all test images, and its course."""
    history: pd.DataFrame
    neighbours: pd.DataFrame
    firing: pd.DataFrame
    support: pd.DataFrame
    examples: pd.DataFrame
    """Some have `heat`: a byte for each cell, at the image's own checkpoint and at a later one."""
    classes: pd.DataFrame
    images: pd.DataFrame
    image_features: pd.DataFrame
    steps: pd.DataFrame
    """Each feature's strength at every checkpoint, where some lie within a task."""
    passages: pd.DataFrame
    lost_tokens: pd.DataFrame
    """These two are for a language model, which has no `classes`. Its `firing` and `support` are
    about tokens, and its `heat` has a byte for each token of the example's text."""


CATALOGUE_TABLES = [table.name for table in fields(Catalogue)]


def observe_tasks(
    sites: Sequence[Site],
    dictionaries: Mapping[str, str],
    features: Mapping[PairId, PairFeatures],
    metric: Metric,
) -> Observed:
    """Every task's features: as its latest pair found them, or else at its own checkpoint."""

    def key(site: Site, task: int) -> str:
        pair = PairId(task, site.name, task, site.store.manifest.later(task))
        if pair in features:
            return features[pair].latents
        return observe_alone(site, task, dictionaries[site.name], metric)

    return {x.name: {t: key(x, t) for t in x.store.manifest.distinct_tasks} for x in sites}


def make_catalogue(
    store: Store,
    sites: Sequence[Site],
    dictionaries: Mapping[str, str],
    observed: Observed,
    needed: pd.DataFrame,
) -> Catalogue:
    """The catalogue. It keeps the images, by `task` and `row`, that are `needed`."""
    key = key_of(
        store.key,
        observed,
        needed.reindex(columns=images.IMAGE).to_dict("list"),
        code_key(__name__),
    )

    def make() -> Findings:
        entries = site_entries(store, observed)
        kept = images.kept_images(store, list(entries.values()), needed)
        loaded = {site.name: load_dictionary(site, dictionaries[site.name]) for site in sites}
        cells = sum(
            math.prod(x.info.grid or ()) * len(loaded[x.name]) for x in sites if has_heat_maps(x)
        )
        maps = min(max(HEAT_BYTES // max(2 * cells, 1), 1), MOST_HEAT_MAPS)
        by_site = [
            _site_tables(
                site, loaded[site.name], observed[site.name], entries[site.name], kept, maps
            )
            for site in progress(sites, "Cataloguing features", "sites")
            if loaded[site.name].scale.any()
        ]
        empty = [pd.DataFrame(columns=["site", "feature"])]
        tables = {
            name: pd.concat([x[name] for x in by_site] or empty, ignore_index=True)
            for name in CATALOGUE_TABLES[:6]
        }
        of_tokens, none = store.layout.vocabulary, pd.DataFrame()
        tables |= {
            "classes": none if of_tokens else classes.class_table(store),
            "images": images.image_table(store, kept),
            "image_features": images.image_features(entries, kept),
            "steps": feature_steps(sites, dictionaries),
            "passages": tokens.passage_table(store) if of_tokens else none,
            "lost_tokens": tokens.lost_token_table(store) if of_tokens else none,
        }
        return Findings(tables)

    return Catalogue(
        **Findings.from_shard(store.shards.cached(key, lambda: make().to_shard())).tables
    )


def site_entries(store: Store, observed: Observed) -> dict[str, pd.DataFrame]:
    """Each site's `entry_table`."""
    return {
        site: entry_table({task: load_on_images(store, key) for task, key in keys.items()})
        for site, keys in observed.items()
    }


def _site_tables(
    site: Site,
    dictionary: Dictionary,
    observed: Mapping[int, str],
    entries: pd.DataFrame,
    kept: pd.DataFrame,
    maps: int,
) -> dict[str, pd.DataFrame]:
    store, tasks = site.store, site.store.manifest.distinct_tasks
    directions = history.scaled_directions(site, dictionary)
    through_time = history.history_table(dictionary, directions)
    seen = {task: load_on_images(store, key) for task, key in observed.items()}
    examples = images.example_table(entries, kept, store.seed)
    if store.layout.vocabulary:
        firing, support = (
            tokens.firing_table(store, entries),
            tokens.promoted_table(site, dictionary, seen),
        )
        names, examples["heat"] = (
            tokens.feature_names(firing, support),
            tokens.highlights(store, examples, seen),
        )
    else:
        firing, support = (
            classes.firing_table(store, entries),
            classes.support_table(store.layout, seen),
        )
        names = classes.feature_names(firing, store.layout, len(tasks))
    features = history.course_table(through_time.strength.to_numpy().reshape(len(dictionary), -1))
    features = features.assign(
        name=names,
        stability=dictionary.stability.cpu().numpy(),
        frequency=entries.feature.value_counts() / sum(len(store.rows(t, "test")) for t in tasks),
    ).fillna({"name": f"no test {store.manifest.kind}", "frequency": 0})
    if has_heat_maps(site):
        examples["heat"] = _heat(site, dictionary, examples.groupby("feature").head(maps))
    tables = {
        "features": features.reset_index(names="feature"),
        "history": through_time,
        "neighbours": history.neighbour_table(directions),
        "firing": largest(firing, "share", "feature", classes.SHOWN),
        "support": support,
        "examples": examples,
    }
    live = dictionary.scale.nonzero()[:, 0].tolist()
    return {
        name: table[table.feature.isin(live)].assign(site=site.name)[["site", *table]]
        for name, table in tables.items()
    }


def _heat(site: Site, dictionary: Dictionary, examples: pd.DataFrame) -> pd.Series:
    """Both maps of each example, on the one scale of its feature's greatest value."""
    maps = torch.zeros(len(examples), 2, math.prod(site.info.grid or ()))
    for task, places in examples.groupby("task").indices.items():
        ends = int(task), site.store.manifest.later(int(task))
        maps[places] = heat_maps(site, dictionary, ends[0], ends, examples.iloc[places]).transpose(
            0, 1
        )
    greatest = pd.Series(maps.amax((1, 2)).numpy()).groupby(examples.feature.to_numpy())
    scale = torch.tensor(greatest.transform("max").to_numpy()).clamp_min(1e-12)[:, None, None]
    levels = (255 * maps / scale).clamp(0, 255).byte().numpy()
    return pd.Series([x.tobytes() for x in levels], examples.index, dtype=object)
