"""Measuring every pair's features, and keeping the results in the store."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache

import pandas as pd
import torch

from cl_interp.accounts.pair import Pair, PairId
from cl_interp.attribution.blame import attribute
from cl_interp.attribution.feature_table import feature_table
from cl_interp.attribution.image_tables import confusion_table, image_table
from cl_interp.attribution.observation import Observation, observe
from cl_interp.attribution.on_images import OnImages
from cl_interp.attribution.restoration import restore
from cl_interp.attribution.top_examples import top_example_table
from cl_interp.devices import Team
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.stage import load_dictionary
from cl_interp.features.blame import SHOWN
from cl_interp.features.stability import STABLE
from cl_interp.keys import code_key, key_of
from cl_interp.metrics import Metric
from cl_interp.progress import progress
from cl_interp.store.findings import Findings
from cl_interp.store.site import Site
from cl_interp.store.store import Store


@dataclass(frozen=True)
class FeatureTables:
    """The tables about features, named as their files are. One that does not apply is empty."""

    features: pd.DataFrame
    dictionaries: pd.DataFrame
    faces: pd.DataFrame
    """The top-activating examples."""
    images: pd.DataFrame = field(default_factory=pd.DataFrame)
    confusions: pd.DataFrame = field(default_factory=pd.DataFrame)
    restoration: pd.DataFrame = field(default_factory=pd.DataFrame)
    specificity: pd.DataFrame = field(default_factory=pd.DataFrame)


@dataclass(frozen=True)
class Coverage:
    """How much of a task the dictionary holds. `Observation` defines these."""

    fvu: float
    spliced_before: float
    spliced_after: float
    changed: float


@dataclass(frozen=True)
class PairFeatures:
    """All that is found of one pair's features."""

    tables: FeatureTables
    coverage: Coverage
    latents: str
    """The key for `load_on_images`."""


def measure_features(
    pairs: Sequence[Pair], dictionaries: Mapping[str, str], team: Team
) -> dict[PairId, PairFeatures]:
    """The features of each pair. `dictionaries` has the key of each site's."""
    code, load = code_key(__name__), cache(load_dictionary)
    keys = {pair.id: key_of(pair.key, dictionaries[pair.site.name], code) for pair in pairs}
    for pair in progress(team.share(pairs), "Measuring features", "pairs"):
        key, shards = keys[pair.id], pair.store.shards
        if key not in shards or _latents_key(key) not in shards:
            # A fresh pair, whose readouts do not keep models in memory afterwards.
            findings, seen = _measure(replace(pair), load(pair.site, dictionaries[pair.site.name]))
            shards.cached(key, findings.to_shard)
            shards.cached(_latents_key(key), OnImages.of(seen).to_shard)
    team.wait()
    return {pair.id: _read(pair.store, keys[pair.id]) for pair in pairs}


def load_on_images(store: Store, key: str) -> OnImages:
    """The features on the old task's test images."""
    return OnImages.from_shard(store.shard(key))


def observe_alone(site: Site, task: int, dictionary: str, metric: Metric) -> str:
    """The key for `load_on_images` of a task that no pair is about, such as the last."""
    pair = Pair(site, task, task, metric)
    key = key_of(pair.key, dictionary, code_key(__name__))
    if key not in site.store.shards:
        loaded = load_dictionary(site, dictionary)
        seen = observe(pair, loaded, attribute(pair, loaded))
        site.store.shards.write(key, OnImages.of(seen).to_shard())
    return key


def _latents_key(key: str) -> str:
    return key_of(key, "latents")


def _read(store: Store, key: str) -> PairFeatures:
    found = Findings.from_shard(store.shard(key))
    return PairFeatures(FeatureTables(**found.tables), Coverage(**found.summary), _latents_key(key))


def _measure(pair: Pair, dictionary: Dictionary) -> tuple[Findings, Observation]:
    attribution = attribute(pair, dictionary)
    seen = observe(pair, dictionary, attribution)
    tables = FeatureTables(
        features=feature_table(pair, dictionary, attribution, seen.frequency),
        dictionaries=_dictionary_table(dictionary, seen),
        faces=top_example_table(pair, dictionary, attribution.most_blamed()[:SHOWN], seen.latents),
    )
    if pair.readouts:
        images = image_table(pair, attribution, seen)
        confusions = pd.DataFrame() if pair.text else confusion_table(pair, images, seen)
        tables = replace(tables, images=images, confusions=confusions)
    if pair.readouts and len(dictionary) and pair.coordinates[pair.after].related:
        restored = restore(pair, dictionary, attribution, seen.latents)
        tables = replace(tables, restoration=restored.curves, specificity=restored.specificity)
    before, after = seen.spliced.tolist()
    coverage = Coverage(float(seen.fvu.nanmean()), before, after, seen.changed)
    return Findings(vars(tables), asdict(coverage)), seen


def _dictionary_table(dictionary: Dictionary, seen: Observation) -> pd.DataFrame:
    checked = not dictionary.stability.isnan().any()
    row = {
        "latents": len(dictionary),
        "features": int((dictionary.scale > 0).sum()),
        "stable": float((dictionary.stability > STABLE).sum()) if checked else torch.nan,
        "l0": float(seen.frequency.sum()),
        "fvu": float(seen.fvu.nanmean()),
        "fvu_before": float(seen.fvu[0]),
        "fvu_after": float(seen.fvu[1]),
    }
    return pd.DataFrame([row])
