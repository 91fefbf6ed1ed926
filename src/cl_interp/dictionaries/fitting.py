"""Fitting each pair's dictionaries, and keeping them in the store."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import crosscoders
from cl_interp.devices import Team
from cl_interp.dictionaries.design import fit_crosscoders
from cl_interp.dictionaries.dictionary import Dictionary, from_shard, to_shard
from cl_interp.dictionaries.encoding import encode, regressor
from cl_interp.dictionaries.pair import Pair, Selection, pairs
from cl_interp.dictionaries.sample import Sample
from cl_interp.errors import InputError
from cl_interp.keys import key_of, source_key
from cl_interp.progress import progress
from cl_interp.store.context import Context
from crosscoders import Crosscoder

ROWS = 2**13
"""The most rows that each half takes from the old task, and the most from the later tasks."""


def crosscode(context: Context, team: Team) -> None:
    """Fit the dictionaries that the store lacks."""
    absent = [pair for pair in team.share(pairs(context)) if key(pair) not in context.shards]
    for pair in progress(absent, "Fitting crosscoders", "pairs"):
        context.shards.write(key(pair), to_shard(_fit(pair)))
    team.wait()


def key(pair: Pair) -> str:
    """The shard of a pair's dictionaries."""
    code = source_key(Path(__file__).parent), source_key(Path(crosscoders.__file__).parent)
    return key_of(pair.key, pair.context.manifest.latents, code)


def dictionaries(pair: Pair) -> list[Dictionary]:
    """The dictionary whose features are reported, the two from disjoint halves of its images that
    check it, and perhaps a rival of another design."""
    return from_shard(pair.context.shards.read(key(pair)), pair.context.device)


def _fit(pair: Pair) -> list[Dictionary]:
    if (count := len(pair.context.rows(pair.task, "train"))) < 4:
        raise InputError(f"Task {pair.task} has {count} training images: too few for two fits.")
    old = pair.select([pair.task], "train", 2 * ROWS)
    # The later tasks' rows steady the components too, but must not drown the old task's.
    later = pair.select(pair.span[1:], "train", min(2 * ROWS, 4 * count * pair.stored_count))
    random = torch.Generator().manual_seed(pair.context.seed)
    halves = zip(_divided(old, random), _divided(later, random), strict=True)
    images = [old | later, *(old | later for old, later in halves)]
    samples = [Sample(pair.rows("train", x), len(x[pair.task]) * pair.stored_count) for x in images]
    fits = fit_crosscoders(
        samples[0], samples[1:], pair.context.seed, pair.context.manifest.latents
    )
    # A rival is fitted to the first half. Only the reported dictionary follows every checkpoint.
    return [
        _gauged(pair, *fit, samples[n], images[n], pair.ends if n else pair.span)
        for n, fit in zip((0, 1, 2, 1), fits, strict=False)
    ]


def _divided(images: Selection, random: torch.Generator) -> list[Selection]:
    shuffled = {task: x[torch.randperm(len(x), generator=random)] for task, x in images.items()}
    return [{task: x[fit::2].sort().values for task, x in shuffled.items()} for fit in range(2)]


def _gauged(
    pair: Pair,
    coder: Crosscoder,
    features: int,
    sample: Sample,
    images: Selection,
    span: Sequence[int],
) -> Dictionary:
    """Scale each live latent to unit RMS, on the old task or the later ones, whichever uses it
    more, and find its direction at each checkpoint by least squares."""
    latents = encode(coder, sample.rows)
    old, later = (_rms(part) for part in latents.tensor_split([sample.old]))
    # A direction fitted to a row or two is noise.
    live = ((latents > 0).sum(0) >= min(5, len(latents) // 4)).nonzero()[:, 0]
    scale = 1 / torch.maximum(old, later)[live]
    latents = latents[:, live] * scale

    solver, centred = regressor(latents), latents - latents.mean(0)
    scatter = centred.T @ centred
    directions, explained = [], []
    for checkpoint in span:
        h = pair.stored(checkpoint, "train", images).flatten(0, 1)
        directions.append(phi := solver @ h.sub_(h.mean(0)))
        explained.append(((scatter @ phi * phi).sum() / h.norm() ** 2).nan_to_num(1))
    means, used = torch.stack([pair.means[s] for s in pair.ends]), (old >= later / 4)[live]
    size = int((live < features).sum())
    return Dictionary(
        coder, size, means, live, scale, torch.stack(directions), torch.stack(explained), used
    )


def _rms(latents: Tensor) -> Tensor:
    return (latents.square().sum(0) / max(len(latents), 1)).sqrt()
