"""A dictionary on the old task's test images: its latents, its error, and the loss it covers."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from cl_interp.accounts.pair import Pair
from cl_interp.attribution.blame import Attribution, gradients
from cl_interp.attribution.restoration import direction_changes
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.features.blame import support


@dataclass(frozen=True)
class Observation:
    """An axis of 2 is the earlier and the later checkpoint. Accuracies need readouts, and are
    otherwise NaN."""

    latents: Float[Tensor, "image feature"]
    """Sparse. At an inner site, means over positions."""
    blame: Float[Tensor, "image feature"]
    """Sparse: the fall in each feature's part of each image's margin."""
    class_support: Float[Tensor, "2 label feature"]
    """Each feature's mean part of the margin of each of the task's classes, in their order."""
    frequency: Float[Tensor, " feature"]
    """The share of the images, or of their positions, on which each feature fires."""
    fvu: Float[Tensor, " 2"]
    spliced: Float[Tensor, " 2"]
    """Accuracy with the reconstruction in place of the activations."""
    changed: float
    """The earlier checkpoint's accuracy within the task once every feature, and nothing else, has
    its later direction. NaN where the checkpoints' units cannot be compared."""


@torch.no_grad()
def observe(pair: Pair, dictionary: Dictionary, attribution: Attribution) -> Observation:
    """One pass over the test images."""
    (a, b), targets, phi = pair.ends, pair.targets("test"), dictionary.directions
    typical = pair.site.inliers(pair.task, "test")
    change = direction_changes(pair, dictionary, a, b)
    latents, blame, firing = [], [], torch.zeros_like(dictionary.scale)
    error, energy, spliced, changed = *phi.new_zeros(3, 2), 0.0
    labels = pair.store.rows(pair.task, "test").labels
    members = (labels == torch.tensor(pair.store.layout.classes[pair.task])[:, None]).to(phi)
    members, class_support = (
        normalize(members, p=1),
        phi.new_zeros(2, len(members), len(dictionary)),
    )
    for rows, h in pair.test_batches(sorted({a, b, *dictionary.encoder.reads})):
        z, y, counted = dictionary.encode(h), targets[rows], torch.isin(rows, typical)
        latents.append(z.mean(1).to_sparse())
        firing += (z > 0).float().mean(1).sum(0)
        fall, centred = torch.zeros_like(z[:, 0]), z - attribution.mean
        readouts = {s: x for s, x in pair.readouts_on("test", rows).items() if s in pair.ends}
        slopes = gradients(pair, readouts, h, y)
        for end, s in enumerate(pair.ends):
            mean, explained = attribution.activation_means[end], centred @ phi[s]
            energy[end] += (h[s] - mean)[counted].square().sum()
            error[end] += (h[s] - mean - explained)[counted].square().sum()
            if readout := readouts.get(s):
                part = support(z, phi[s], slopes[s][0])
                fall += -part if end else part
                class_support[end] += members[:, rows] @ part
                spliced[end] += pair.metric.score(
                    readout(mean + explained), y, pair.choices(s)
                ).sum()
        blame.append(fall.to_sparse())
        if pair.readouts:
            changed += float(
                pair.metric.score(readouts[a](h[a] + centred @ change), y, pair.own).sum()
            )

    images, comparable = len(targets), pair.readouts and pair.coordinates[b].related
    offsets = [pair.sampling_offset(s) for s in pair.ends]
    return Observation(
        torch.cat(latents).coalesce(),
        torch.cat(blame).coalesce(),
        class_support,
        firing / images,
        error / energy,
        spliced / images + phi.new_tensor(offsets) if pair.readouts else spliced.fill_(torch.nan),
        changed / images + offsets[0] if comparable else torch.nan,
    )
