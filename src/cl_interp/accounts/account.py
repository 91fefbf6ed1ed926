"""Drawing up a pair's account. The maps are fitted on training images, and scored on test ones."""

from collections.abc import Iterable, Sequence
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
from cl_interp.store import positions
from cl_interp.store.site import Stored

VECTORS, IMAGES, POSITIONS = 2**15, 2**12, 8
"""The most training images that the map is fitted to: at a site of one vector, and at a site of
several positions, of which it takes this many from each image."""
ROUNDING = 1e-5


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
    inliers = pair.site.choose(pair.task, "test", count)
    train = _sample(pair, pair.training_batches(count, pair.ends))
    test = _sample(pair, pair.site.whole(pair.task, "test", inliers, pair.ends))
    unchanged = _unchanged(pair, train)
    fitted = _predictor(pair, [train], train.means, unchanged, optimistic=False)
    optimistic = _predictor(pair, [train, test], train.means, unchanged, optimistic=True)
    scores = _scores(pair, train.means, unchanged, fitted, optimistic)
    groups, total = pair.store.rows(pair.task, "test").groups, None
    if text := pair.text:
        lost = text.sums(pair.before) - text.sums(pair.after)
        (total,) = ratio_estimates(lost[:, None], text.counts, pair.store.seed)
    return decompose(scores, pair.store.seed, groups, total), scores


def _sample(pair: Pair, batches: Iterable[tuple[Tensor, dict[int, Tensor]]]) -> _Sample:
    info, scale = pair.site.info, pair.coordinates[pair.after].scale
    values, places, total = [], [], torch.zeros((), dtype=torch.float64)
    for number, (rows, h) in enumerate(batches):
        ends = h[pair.before], h[pair.after] / scale
        count = min(POSITIONS, info.positions)
        chosen = positions.choose(len(rows), count, info, pair.store.seed + number)
        values.append(torch.stack([positions.gather(x, chosen) for x in ends]))
        places.append(chosen.to(pair.store.device))
        total = total + torch.stack([x.sum(0, dtype=torch.float64) for x in ends])
    (before, after), chosen = torch.cat(values, 1), torch.cat(places)
    return _Sample(Stored(before, chosen), Stored(after, chosen), (total / len(chosen)).float())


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


@torch.no_grad()
def _scores(
    pair: Pair, means: Tensor, unchanged: Unchanged, fitted: _Predictor, optimistic: _Predictor
) -> Scores:
    store, targets = pair.store, pair.targets("test")
    coordinates = pair.coordinates[pair.after]
    scales = {pair.before: 1.0, pair.after: coordinates.scale}
    logits = {
        s: store.logits(s, pair.task, "test").to(store.device) for s in pair.ends if not pair.text
    }
    overall, within = torch.zeros(2, 2, len(targets), device=store.device, dtype=torch.float64)

    def score(readout: Readout, scale: float, rows: Tensor, h: Tensor) -> Tensor:
        return pair.metric.score(readout(h * scale), targets[rows], pair.own).double()

    recovered, optimistic_scores, coalition_scores = [], [], []
    for rows, h in pair.test_batches(pair.ends):
        readouts = pair.readouts_on("test", rows)
        for end, s in enumerate(pair.ends):
            own = readouts[s](h[s])
            if logits:
                _require_faithful(pair, s, own, logits[s][rows])
                own = logits[s][rows]
            overall[end, rows], within[end, rows] = pair.scores(own, targets[rows], s)
        before, after = (
            CheckpointState(
                h[s] / scales[s],
                means[end],
                partial(score, readouts[s], scales[s], rows),
                within[end, rows],
            )
            for end, s in enumerate(pair.ends)
        )
        later = after.activations - after.mean
        if pair.has_split:
            coalition_scores.append(coalitions(before, after, fitted(later), unchanged))
            recovered.append(coalition_scores[-1][0, 0, 0])
        else:
            recovered.append(before.score(fitted(later) + before.mean))
        exact = unchanged.drift
        optimistic_scores.append(
            recovered[-1] if exact else before.score(optimistic(later) + before.mean)
        )
    split = torch.cat(coalition_scores, -1) if coalition_scores else None
    return Scores(overall, within, torch.cat(recovered), torch.cat(optimistic_scores), split)


def _require_faithful(pair: Pair, checkpoint: int, logits: Tensor, recorded: Tensor) -> None:
    """Every coalition rests on the readout, so it must give the logits that the network gave."""
    choices = pair.choices(checkpoint)
    if not agree(logits[:, choices], recorded[:, choices]):
        name = pair.store.manifest.checkpoints[checkpoint].name
        raise InputError(
            f"{name}: on task {pair.task}, the logits that follow from {pair.site.name!r} differ "
            "from the recorded ones by more than rounding, so no account can be drawn up. Either "
            "an image's logits depend on the others in its batch, or something bypasses that site "
            "for some images."
        )
