"""From an encoder to a `Dictionary`: its features' scales, directions, probes and stability."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

import crosscoders
from cl_interp.data.sampling import shuffled
from cl_interp.dictionaries.batches import Batches
from cl_interp.dictionaries.dictionary import Dictionary, ProbeScores
from cl_interp.dictionaries.encoder import Encoder
from cl_interp.features.recovery import ProbeFitter, recovery
from cl_interp.features.stability import stability
from cl_interp.store.site import Selection, Site

FEWEST_FIRINGS = 5
"""A direction that is fitted to fewer rows is noise."""
PROBE_ROWS, TEST_ROWS = 2**14, 2**13


def dictionary_of(
    site: Site,
    encoder: Encoder,
    halves: Sequence[Encoder],
    images: Selection,
    offsets: Float[Tensor, "checkpoint position width"],
) -> Dictionary:
    """The dictionary of `encoder`'s latents on these training images. `halves` are two encoders
    that were fitted to disjoint halves of them, or none."""
    rows, tasks = Batches(site, "train", images, offsets), site.store.layout.tasks
    scale, usage = _scales(rows, encoder, len(tasks))
    directions = offsets.new_zeros(0, len(offsets), offsets.shape[2])
    if encoder.size:
        directions, _ = crosscoders.least_squares((z * scale, h) for z, h in rows.encoded(encoder))
    train, test = (
        Batches(
            site, "train", site.select(tasks, "train", max(PROBE_ROWS, 32 * encoder.size)), offsets
        ),
        Batches(site, "test", site.select(tasks, "test", TEST_ROWS), offsets),
    )
    known, wanted = train.latents(encoder) * scale, test.latents(encoder) * scale
    stable = torch.full_like(scale, torch.nan)
    if halves:
        stable = stability(known, *(train.latents(half) for half in halves))
    probe_scores = [
        fit_probes(train.at(s), known, test.at(s), wanted, site.store.seed)
        for s in site.checkpoints
    ]
    tokens, directions = site.store.manifest.tokens, directions.transpose(0, 1).contiguous()
    return Dictionary(encoder, tokens, offsets, scale, directions, usage, stable, probe_scores)


def fit_probes(
    train: Float[Tensor, "row width"],
    known: Float[Tensor, "row feature"],
    test: Float[Tensor, "test width"],
    wanted: Float[Tensor, "test feature"],
    seed: int,
) -> ProbeScores:
    """Fit probes for the `known` latents to one checkpoint, and score them on the `wanted`."""
    fit = ProbeFitter(train)
    probes, blind = (
        fit(known),
        fit(known.index_select(0, shuffled(len(known), seed).to(train.device))),
    )
    return ProbeScores(probes, recovery(probes, test, wanted), recovery(blind, test, wanted))


def _scales(
    rows: Batches, encoder: Encoder, tasks: int
) -> tuple[Float[Tensor, " feature"], Float[Tensor, "task feature"]]:
    """The factors that give the latents unit RMS, and their RMS on each task after that."""
    owners = torch.cat([torch.full((len(x),), t) for x, t in zip(rows, rows.tasks, strict=True)])
    latents = rows.latents(encoder).coalesce()
    (row, feature), values = latents.indices(), latents.values()
    owners = owners.to(row.device)
    squares = values.new_zeros(tasks, encoder.size)
    squares.index_put_((owners[row], feature), values.square(), accumulate=True)
    live = feature.bincount(minlength=encoder.size) >= FEWEST_FIRINGS
    scale = torch.where(live, (squares.sum(0) / len(owners)).rsqrt(), 0)
    return scale, (squares / owners.bincount(minlength=tasks).clamp_min(1)[:, None]).sqrt() * scale
