"""Fitting each pair's two dictionaries, on disjoint images, and keeping them in the store."""

from pathlib import Path

import torch
from torch import Tensor

import crosscoders
from cl_interp.devices import Team
from cl_interp.dictionaries.design import Sample, fit_crosscoders
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.pair import Pair, Selection, pairs
from cl_interp.errors import InputError
from cl_interp.keys import key_of, source_key
from cl_interp.progress import progress
from cl_interp.store.context import Context
from crosscoders import Crosscoder

FITS = 2
ROWS = 2**13
"""The most rows that one fit takes from the old task. It takes as many from the later tasks."""


def crosscode(context: Context, team: Team) -> None:
    """Fit the dictionaries that the store lacks."""
    wanted = team.share(pairs(context))
    absent = [pair for pair in wanted if not all(key in context.shards for key in keys(pair))]
    for pair in progress(absent, "Fitting crosscoders", "pairs"):
        for key, dictionary in zip(keys(pair), _fit(pair), strict=True):
            context.shards.write(key, dictionary.to_shard())
    team.wait()


def keys(pair: Pair) -> list[str]:
    """The shards of a pair's dictionaries."""
    code = source_key(Path(__file__).parent), source_key(Path(crosscoders.__file__).parent)
    return [key_of(pair.key, pair.context.manifest.latents, code, fit) for fit in range(FITS)]


def dictionaries(pair: Pair) -> list[Dictionary]:
    """A pair's dictionaries: the one whose features are reported, then the one that checks it."""
    context = pair.context
    return [Dictionary.from_shard(context.shards.read(key), context.device) for key in keys(pair)]


def _fit(pair: Pair) -> list[Dictionary]:
    if (images := len(pair.context.rows(pair.task, "train"))) < 2 * FITS:
        raise InputError(f"Task {pair.task} has {images} training images: too few for two fits.")
    old = pair.select([pair.task], "train", FITS * ROWS)
    later = pair.select(pair.span[1:], "train", len(old[pair.task]) * pair.stored_count)
    random = torch.Generator().manual_seed(pair.context.seed)
    halves = list(zip(_divided(old, random), _divided(later, random), strict=True))
    samples = [Sample(pair.rows("train", old), pair.rows("train", later)) for old, later in halves]
    coders = fit_crosscoders(samples, pair.context.seed, pair.context.manifest.latents)
    spans = [list(pair.span), *[list(pair.ends)] * (FITS - 1)]
    return [
        _gauged(pair, coder, sample, old | later, span)
        for coder, sample, (old, later), span in zip(coders, samples, halves, spans, strict=True)
    ]


def _divided(images: Selection, random: torch.Generator) -> list[Selection]:
    shuffled = {task: x[torch.randperm(len(x), generator=random)] for task, x in images.items()}
    return [
        {task: x[fit::FITS].sort().values for task, x in shuffled.items()} for fit in range(FITS)
    ]


def _gauged(
    pair: Pair, coder: Crosscoder, sample: Sample, images: Selection, span: list[int]
) -> Dictionary:
    """Scale each live latent to unit RMS, on the old task or the later ones, whichever uses it
    more, and find its direction at each checkpoint by least squares."""
    latents = coder.encode(sample.rows)
    old, later = (_rms(part) for part in latents.tensor_split([len(sample.old)]))
    # A direction fitted to a row or two is noise.
    live = ((latents > 0).sum(0) >= min(5, len(latents) // 4)).nonzero()[:, 0]
    scale = 1 / torch.maximum(old, later)[live]
    latents = latents[:, live] * scale

    def directions(checkpoint: int) -> Tensor:
        targets = pair.stored(checkpoint, "train", images).flatten(0, 1)
        return crosscoders.least_squares([(latents, targets)])[0] if len(live) else targets[:0]

    means = torch.stack([pair.means[s] for s in pair.ends])
    stacked = torch.stack([directions(checkpoint) for checkpoint in span])
    return Dictionary(coder, means, live, scale, stacked, old=(old >= later / 10)[live])


def _rms(latents: Tensor) -> Tensor:
    return (latents.square().sum(0) / max(len(latents), 1)).sqrt()
