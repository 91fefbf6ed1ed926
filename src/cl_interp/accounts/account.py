"""Drawing up a pair's account. The maps are fitted on training images, and scored on test ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.errors import InputError
from cl_interp.features.account import (
    Account,
    CheckpointState,
    Scores,
    Unchanged,
    coalitions,
    decompose,
    ratio_estimates,
)
from cl_interp.features.regression import MOST_AXES, Affine, predict_earlier
from cl_interp.models.heads import agree
from cl_interp.models.readouts import Readout
from cl_interp.models.running import FULL, autocast
from cl_interp.models.sites import FEATURES
from cl_interp.store import positions
from cl_interp.store.site import Stored
from cl_interp.study.layout import Split

VECTORS, IMAGES, POSITIONS = 2**15, 2**12, 8
"""The most training images that the map is fitted to: at a site of one vector, and at a site of
several positions, of which it takes this many from each image."""
ROUNDING, HALF_ROUNDING = 1e-5, 0.1

Batch = tuple[Tensor, Sequence[dict[int, Tensor]]]
"""Some images' rows and, for each of several pairs, their activations at its two checkpoints."""


@dataclass(frozen=True)
class _Sample:
    """Some images at both checkpoints, in the units of the earlier one."""

    before: Stored
    after: Stored
    means: Float[Tensor, "2 position width"]


def account_of(pair: Pair) -> tuple[Account, Scores]:
    """The account of a pair that has readouts, and each test image's scores behind it."""
    count = VECTORS if pair.site.info.positions == 1 else IMAGES
    count = min(count, MOST_AXES) if pair.site.info.width > MOST_AXES else count
    train, inliers = (pair.site.choose(pair.task, split, count) for split in ("train", "test"))

    def read(split: Split, images: Tensor) -> Iterable[Batch]:
        return ((rows, [h]) for rows, h in pair.site.whole(pair.task, split, images, pair.ends))

    (scores,) = scores_of([pair], read, train, inliers, torch.arange(len(pair.targets("test"))))
    groups, total = pair.store.rows(pair.task, "test").groups, None
    if text := pair.text:
        lost = text.sums(pair.before) - text.sums(pair.after)
        (total,) = ratio_estimates(lost[:, None], text.counts, pair.store.seed)
    return decompose(scores, pair.store.seed, groups, total), scores


@torch.no_grad()
def scores_of(
    pairs: Sequence[Pair],
    read: Callable[[Split, Tensor], Iterable[Batch]],
    train: Tensor,
    inliers: Tensor,
    test: Tensor,
    sampled: bool = False,
) -> list[Scores]:
    """The scores of the images `test`, for pairs that differ only in their site. The maps are
    fitted to the images `train`, and the optimistic ones also to the test images `inliers`.

    A `sampled` account is there to be quick. Its readouts run in the study's precision, and are
    checked against the recorded logits on a few images of each batch.
    """
    samples = _samples(pairs, read("train", train)), _samples(pairs, read("test", inliers))
    scorers = [_Scorer(*one, sampled) for one in zip(pairs, *samples, strict=True)]
    parts = [
        [scorer(rows, h) for scorer, h in zip(scorers, each, strict=True)]
        for rows, each in read("test", test)
    ]
    return [Scores.joined(own) for own in zip(*parts, strict=True)]


def _samples(pairs: Sequence[Pair], batches: Iterable[Batch]) -> list[_Sample]:
    values: list[list[Tensor]] = [[] for _ in pairs]
    places: list[list[Tensor]] = [[] for _ in pairs]
    totals = [torch.zeros((), dtype=torch.float64) for _ in pairs]
    for number, (rows, each) in enumerate(batches):
        for i, (pair, h) in enumerate(zip(pairs, each, strict=True)):
            ends, info = (
                (h[pair.before], h[pair.after] / pair.coordinates[pair.after].scale),
                pair.site.info,
            )
            count = min(POSITIONS, info.positions)
            chosen = positions.choose(len(rows), count, info, pair.store.seed + number)
            values[i].append(torch.stack([positions.gather(x, chosen) for x in ends]))
            places[i].append(chosen.to(pair.store.device))
            totals[i] = totals[i] + torch.stack([x.sum(0, dtype=torch.float64) for x in ends])

    def sample(own: list[Tensor], where: list[Tensor], total: Tensor) -> _Sample:
        (before, after), chosen = torch.cat(own, 1), torch.cat(where)
        return _Sample(Stored(before, chosen), Stored(after, chosen), (total / len(chosen)).float())

    return list(map(sample, values, places, totals))


def _centred(sample: _Sample, means: Tensor) -> Float[Tensor, "2 image stored width"]:
    values = torch.stack([sample.before.values, sample.after.values])
    return values - means[:, sample.before.positions]


def _unchanged(pair: Pair, train: _Sample) -> Unchanged:
    size = ROUNDING * train.before.values.square().mean().sqrt()

    def equal(both: Tensor) -> bool:
        return bool((both[0] - both[1]).square().mean().sqrt() <= size)

    readout = pair.reads_alike(pair.after, pair.coordinates[pair.after].scale)
    return Unchanged(equal(train.means), readout, equal(_centred(train, train.means)))


@dataclass(frozen=True)
class _Predictor:
    """Predicts the earlier checkpoint's centred activations from the later one's, position by
    position. A class token is unlike the others, so it has a map of its own."""

    maps: Sequence[Affine]
    """For all positions; or for the class token and then the rest; or none, for the identity."""

    def __call__(self, later: Float[Tensor, "image position width"]) -> Tensor:
        if len(self.maps) < 2:
            return self.maps[0](later) if self.maps else later
        return torch.cat([self.maps[0](later[:, :1]), self.maps[1](later[:, 1:])], 1)


def _predictor(
    pair: Pair, samples: Sequence[_Sample], means: Tensor, unchanged: Unchanged, optimistic: bool
) -> _Predictor:
    if unchanged.drift:
        return _Predictor([])
    rows, info = torch.cat([_centred(x, means) for x in samples], 1), pair.site.info
    apart = info.positions > 1 and positions.has_class_token(info)
    groups = (x.flatten(1, 2) for x in (rows.tensor_split([1], 2) if apart else [rows]))
    return _Predictor([predict_earlier(later, earlier, optimistic) for earlier, later in groups])


class _Scorer:
    """Holds a pair's maps, and gives the scores of a batch of test images."""

    def __init__(self, pair: Pair, train: _Sample, test: _Sample, sampled: bool) -> None:
        self.pair, self.means, self.unchanged = pair, train.means, _unchanged(pair, train)
        self.fitted = _predictor(pair, [train], self.means, self.unchanged, optimistic=False)
        self.optimistic = _predictor(
            pair, [train, test], self.means, self.unchanged, optimistic=True
        )
        self.precision = pair.store.manifest.precision if sampled else FULL
        self.checked = slice(8 if sampled else None)
        store, self.targets = pair.store, pair.targets("test")
        self.logits = {
            s: store.logits(s, pair.task, "test").to(store.device)
            for s in pair.ends
            if not pair.text
        }

    def __call__(self, rows: Tensor, h: dict[int, Tensor]) -> Scores:
        pair, targets, readouts = self.pair, self.targets[rows], self.pair.readouts_on("test", rows)

        def score(readout: Readout, scale: float, activations: Tensor) -> Tensor:
            activations = activations if scale == 1 else activations * scale
            with autocast(pair.store.device, self.precision):
                logits = readout(activations)
            return pair.metric.score(logits.float(), targets, pair.own).double()

        states, real = [], []
        scales = 1.0, pair.coordinates[pair.after].scale
        for s, scale, mean in zip(pair.ends, scales, self.means, strict=True):
            logits = self.logits[s][rows] if self.logits else readouts[s](h[s])
            if self.logits:
                _require_faithful(pair, s, readouts[s](h[s][self.checked]), logits[self.checked])
            real.append(pair.scores(logits, targets, s))
            states.append(
                CheckpointState(h[s] / scale, mean, partial(score, readouts[s], scale), real[-1][1])
            )
        (before, after), split = states, None
        later = after.activations - after.mean
        if pair.has_split:
            split = coalitions(before, after, self.fitted(later), self.unchanged)
            recovered = split[0, 0, 0]
        else:
            recovered = before.score(self.fitted(later) + before.mean)
        exact = self.unchanged.drift
        optimistic = recovered if exact else before.score(self.optimistic(later) + before.mean)
        overall, within = torch.stack(real, 1)
        return Scores(overall, within, recovered, optimistic, split)


def _require_faithful(pair: Pair, checkpoint: int, logits: Tensor, recorded: Tensor) -> None:
    """Every coalition rests on the readout, so it must give the logits that the network gave."""
    choices, manifest = pair.choices(checkpoint), pair.store.manifest
    rerun_in_half = manifest.precision != FULL and pair.site.name != FEATURES
    if not agree(
        logits[:, choices], recorded[:, choices], HALF_ROUNDING if rerun_in_half else None
    ):
        raise InputError(
            f"{manifest.checkpoints[checkpoint].name}: on task {pair.task}, the logits that follow "
            f"from {pair.site.name!r} differ from the recorded ones by more than rounding, so no "
            "account can be drawn up. Either an image's logits depend on the others in its batch, "
            "or something bypasses that site for some images."
        )
