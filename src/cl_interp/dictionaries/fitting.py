"""Fitting each site's dictionary, and keeping it in the store."""

from pathlib import Path
from typing import Any

import crosscoders
from cl_interp.data.sampling import shuffled
from cl_interp.devices import Team
from cl_interp.dictionaries.brought import encoder_of, load_coder, saved_files
from cl_interp.dictionaries.describing import describe
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.encoder import Encoder
from cl_interp.dictionaries.rows import Rows, position_offsets
from cl_interp.errors import InputError
from cl_interp.keys import file_key, key_of, source_key
from cl_interp.progress import progress
from cl_interp.store.context import Context
from cl_interp.store.shards import Shard
from cl_interp.store.site import Selection, Site, studied_sites
from crosscoders import Config, Crosscoder

ROWS, ROWS_PER_CLASS, ROWS_PER_LATENT = 2**15, 256, 64
"""A dictionary is fitted to the most rows that any of these asks for, if there are as many."""


def crosscode(context: Context, team: Team) -> None:
    """Fit the dictionaries that the store lacks."""
    sites = studied_sites(context)
    if context.manifest.dictionary.path and len(sites) > 1:
        raise InputError(
            f"[dictionary] `path` names the dictionary of one site, but the study has {len(sites)}."
            " Keep only that one in `sites`."
        )
    absent = [site for site in team.share(sites) if not _is_stored(site)]
    for site in progress(absent, "Fitting crosscoders", "sites"):
        fitted = _fit(site)
        if not context.manifest.dictionary.path:
            weights = fitted.coder.weights if fitted.coder else {}
            context.shards.write(_coder_key(site), Shard(weights))
        context.shards.write(dictionary_key(site), fitted.to_shard())
    team.wait()


def dictionary_key(site: Site) -> str:
    """The shard of a site's dictionary."""
    settings, package = site.context.manifest.dictionary, Path(__file__).parents[1]
    folders = [package / name for name in ("dictionaries", "features", "store")]
    code = [source_key(folder) for folder in (*folders, Path(crosscoders.__file__).parent)]
    files = [file_key(file) for file in saved_files(Path(settings.path))] if settings.path else []
    classes = len(site.context.layout.names)
    return key_of(site.key, settings.model_dump(exclude={"path"}), files, classes, code)


def load_dictionary(site: Site) -> Dictionary:
    """A site's dictionary, which `crosscode` has fitted."""
    context = site.context
    if context.manifest.dictionary.path:
        encoder = _brought(site)
    else:
        weights: dict[str, Any] = context.shards.read(_coder_key(site)).tensors
        coder = Crosscoder.from_tensors(**weights).to(context.device) if weights else None
        encoder = Encoder(coder, tuple(site.checkpoints))
    return Dictionary.from_shard(context.shards.read(dictionary_key(site)), encoder, context.device)


def _coder_key(site: Site) -> str:
    return key_of(dictionary_key(site), "crosscoder")


def _is_stored(site: Site) -> bool:
    shards, brought = site.context.shards, site.context.manifest.dictionary.path
    return dictionary_key(site) in shards and (bool(brought) or _coder_key(site) in shards)


def _brought(site: Site) -> Encoder:
    settings = site.context.manifest.dictionary
    return encoder_of(load_coder(Path(str(settings.path))), site, settings.checkpoints)


def _fit(site: Site) -> Dictionary:
    context, settings = site.context, site.context.manifest.dictionary
    brought = _brought(site) if settings.path else None
    latents = brought.size if brought else settings.latents or 0
    wanted = max(ROWS, ROWS_PER_CLASS * len(context.layout.names), ROWS_PER_LATENT * latents)
    images = site.select(context.layout.tasks, "train", wanted)
    offsets = position_offsets(site, images)
    if brought:  # It was trained on the activations as they are.
        return describe(site, brought, (), images, offsets.zero_())

    def pooled(some: Selection, number: int) -> Encoder:
        config = Config(
            kind=settings.kind,
            latents=settings.latents,
            k=settings.k,
            seed=3 * context.seed + number,
            device=str(context.device),
        )
        coder = crosscoders.pool(Rows(site, "train", some, offsets), config, fits=settings.fits)
        return Encoder(coder, tuple(site.checkpoints))

    encoder = pooled(images, 0)
    halves = [pooled(_half(images, n, context.seed), 1 + n) for n in range(2) if encoder.size]
    return describe(site, encoder, halves, images, offsets)


def _half(images: Selection, which: int, seed: int) -> Selection:
    return {task: x[shuffled(len(x), seed)[which::2]].sort().values for task, x in images.items()}
