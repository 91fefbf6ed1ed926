"""What a small sample, and the replay buffer above all, can tell a head at the last checkpoint."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from math import nan

import pandas as pd
import torch
from torch import Tensor

from cl_interp.analyses.moments import Moments, class_moments, effective_rank, rank, spectrum
from cl_interp.analyses.probes.data import ProbeData
from cl_interp.analyses.probes.discriminant import discriminant, mean_inflation
from cl_interp.analyses.samples import control, never_replayed, per_class

SIZES = (1, 3, 10, 30, 100, 300)


def probe_score(data: ProbeData, masks: Sequence[Tensor], c: float) -> float:
    """The mean accuracy of probes fitted on these rows; undefined if a head would have none."""
    if not all(any(masks[task].any() for task in tasks) for tasks in data.groups):
        return nan
    return data.score(lambda tasks: data.fit(tasks, masks, c))


def samples(data: ProbeData) -> dict[str, list[Tensor]]:
    """The buffer and its control, if there is one. Both get the same rows of the current task, as
    many for each class as the buffer has on average."""
    context, now = data.context, data.checkpoint
    replayed = [context.replayed(now, task) for task in range(now)]
    classes = sum(len(context.rows(j, "train").targets[m].unique()) for j, m in enumerate(replayed))
    if not classes:
        return {}
    quota = round(sum(int(mask.sum()) for mask in replayed) / classes)
    targets = context.rows(now, "train").targets
    current = per_class(targets, quota, torch.ones_like(targets).bool(), context.seed)
    return {
        "buffer": [*replayed, current],
        "control": [*(control(context, now, task) for task in range(now)), current],
    }


def sizes(data: ProbeData, c: float, full: float) -> pd.DataFrame:
    """Probe accuracy against the number of images of each class that it is fitted on."""
    context = data.context
    classes = sum(map(len, context.layout.classes))
    fresh = [never_replayed(context, data.checkpoint, j) & data.everything[j] for j in data.tasks]
    targets = [context.rows(task, "train").targets for task in data.tasks]

    def count(masks: Sequence[Tensor]) -> float:
        return sum(int(mask.sum()) for mask in masks) / classes

    rows = []
    for size in SIZES:
        masks = [per_class(targets[j], size, fresh[j], context.seed) for j in data.tasks]
        if count(masks) == size:
            rows.append(("never replayed", float(size), probe_score(data, masks, c)))
    rows.append(("all", count(data.everything), full))
    rows += [(name, count(x), probe_score(data, x, c)) for name, x in samples(data).items()]
    return pd.DataFrame(rows, columns=["images", "per_class", "accuracy"])


def artefacts(data: ProbeData) -> dict[str, pd.DataFrame]:
    """The old classes' statistics by sample, and LDA on each pairing of means and covariance."""
    masks = {"population": data.everything, **samples(data)}
    # With the whole of the old data replayed, nothing is left for a control.
    masks = {name: x for name, x in masks.items() if any(mask.any() for mask in x[:-1])}
    if "buffer" not in masks:
        return {}

    @cache
    def moments(name: str, *tasks: int) -> Moments:
        return class_moments(*data.sample(tasks, masks[name]), data.outputs)

    def score(means: str, covariance: str) -> float:
        return data.score(
            lambda tasks: discriminant(
                moments(means, *tasks),
                None if covariance == "identity" else moments(covariance, *tasks).covariance,
            )
        )

    population = moments("population", *data.tasks)
    means = population.means[population.present]
    _, lengths, axes = torch.linalg.svd(means - means.mean(0), full_matrices=False)
    axes, statistics = axes[: rank(lengths)], []
    for name in masks:
        old = moments(name, *data.tasks[:-1])
        values = spectrum(old.covariance)
        statistics.append(
            {
                "images": name,
                "count": int(old.counts.sum()),
                "rank": rank(values),
                "effective_rank": effective_rank(values),
                "variance": float(old.covariance.trace()),
                "mean_inflation": mean_inflation(old, population),
                "variance_along_means": float((axes @ old.covariance * axes).sum()),
            }
        )
    lda = [(*pair, score(*pair)) for pair in product(masks, [*masks, "identity"])]
    return {
        "buffer": pd.DataFrame(statistics),
        "lda": pd.DataFrame(lda, columns=["means", "covariance", "accuracy"]),
    }
