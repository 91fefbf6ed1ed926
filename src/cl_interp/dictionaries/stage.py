"""Fitting each site's dictionary, and keeping it in the store."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

import crosscoders
from cl_interp.devices import Team
from cl_interp.dictionaries.batches import Batches, position_offsets
from cl_interp.dictionaries.brought import encoder_of, load_coder, saved_files
from cl_interp.dictionaries.describing import dictionary_of
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.encoder import Encoder
from cl_interp.errors import InputError
from cl_interp.keys import code_key, file_key, key_of
from cl_interp.plugins import error_context
from cl_interp.progress import progress
from cl_interp.store.shards import Shard
from cl_interp.store.site import Selection, Site
from cl_interp.study.dictionary import DictionarySettings
from crosscoders import Config, Crosscoder

ROWS, ROWS_PER_CLASS, ROWS_PER_LATENT = 2**15, 256, 64
"""A dictionary is fitted to the most rows that any of these asks for, if there are as many."""


def fit_dictionaries(
    sites: Sequence[Site], settings: DictionarySettings, team: Team
) -> dict[str, str]:
    """Fit the dictionaries that the store lacks. Returns each site's key for `load_dictionary`."""
    if settings.path and len(sites) > 1:
        raise InputError(
            f"[dictionary] `path` names the dictionary of one site, but the study has {len(sites)}."
            " Keep only that one in `sites`."
        )
    keys = {site.name: _key(site, settings) for site in sites}
    for site in progress(team.share(sites), "Fitting crosscoders", "sites"):
        key, shards = keys[site.name], site.store.shards
        if key not in shards or _coder_key(key) not in shards:
            fitted = _fit(site, settings)
            shards.cached(_coder_key(key), partial(_coder_shard, fitted.coder))
            shards.cached(key, fitted.to_shard)
    team.wait()
    return keys


def load_dictionary(site: Site, key: str) -> Dictionary:
    """A dictionary that `fit_dictionaries` has stored. An SAE is read from its own folder."""
    store, settings = site.store, site.store.manifest.dictionary_settings
    saved = store.shard(_coder_key(key))
    coder: Any = None
    if saved.tensors:
        fields: dict[str, Any] = saved.tensors | saved.meta
        coder = Crosscoder.from_tensors(**fields).to(store.device)
    elif settings.path:
        coder = load_coder(Path(settings.path))
    encoder = _encoder(coder, site, settings)
    return Dictionary.from_shard(store.shard(key), encoder, store.device)


def _key(site: Site, settings: DictionarySettings) -> str:
    files = [file_key(file) for file in saved_files(Path(settings.path))] if settings.path else []
    chosen, classes = dict(settings) | {"path": files}, len(site.store.layout.names)
    return key_of(site.key, chosen, classes, code_key(__name__))


def _coder_key(key: str) -> str:
    return key_of(key, "crosscoder")


def _coder_shard(coder: Any) -> Shard:
    return Shard(*coder.parts()) if isinstance(coder, Crosscoder) else Shard()


def _encoder(coder: Any, site: Site, settings: DictionarySettings) -> Encoder:
    if coder is None:
        return Encoder(None, tuple(site.checkpoints))
    return encoder_of(coder, site, settings.checkpoints if settings.path else site.checkpoints)


def _fit(site: Site, settings: DictionarySettings) -> Dictionary:
    store = site.store
    brought = _encoder(load_coder(Path(settings.path)), site, settings) if settings.path else None
    latents = brought.size if brought else settings.latents or 0
    wanted = max(ROWS, ROWS_PER_CLASS * len(store.layout.names), ROWS_PER_LATENT * latents)
    images = site.select(store.layout.tasks, "train", wanted)
    offsets = position_offsets(site, images)
    if brought:  # It was trained on the activations as they are.
        return dictionary_of(site, brought, (), images, offsets.zero_())
    method = partial(_users_fit, settings.method) if settings.method else None

    def fitted(some: Selection, number: int) -> Encoder:
        config = Config(
            kind=settings.kind,
            latents=settings.latents,
            k=settings.k,
            seed=3 * store.seed + number,
            device=str(store.device),
        )
        fit = method or partial(crosscoders.pool, fits=settings.fits)
        return _encoder(fit(Batches(site, "train", some, offsets), config), site, settings)

    encoder = fitted(images, 0)
    halves = [fitted(_half(site, images, n), 1 + n) for n in range(2) if encoder.size]
    return dictionary_of(site, encoder, halves, images, offsets)


def _users_fit(method: Any, batches: Batches, config: Config) -> Crosscoder | None:
    with error_context("The dictionary's `method`"):
        coder = method(batches, config)
    if not isinstance(coder, Crosscoder | None):
        raise InputError(
            f"The dictionary's `method` returned a {type(coder).__name__}. It must return a "
            "`crosscoders.Crosscoder`, or None if it finds no features."
        )
    return coder


def _half(site: Site, images: Selection, which: int) -> Selection:
    def half(task: int) -> Tensor:
        order = site.in_random_order(task, "train", images[task])
        by_window = site.store.rows(task, "train").groups is not None
        return (order.tensor_split(2)[which] if by_window else order[which::2]).sort().values

    return {task: half(task) for task in images}
