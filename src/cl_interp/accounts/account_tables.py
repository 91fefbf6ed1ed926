"""The tables about an old task as a whole: its account, dictionary, restoration and images."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cl_interp.accounts.ranking import Ranking
from cl_interp.accounts.trial import edits
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.pair import Pair
from cl_interp.features.account import CAUSES, causes, intervals
from cl_interp.features.fates import Thresholds


def account_row(pair: Pair, trial: Mapping[str, Tensor]) -> dict[str, Any]:
    """The causes as the mean of the two halves' fits, with their spread and intervals.

    The split between fading and rotation depends on the kind of dictionary, so their spread and
    intervals also cover the rival's.
    """
    context, task = pair.context, pair.task
    before, after = (context.right(s, task) for s in pair.ends)
    picked = context.layout.predict(context.logits(pair.after, task, "test"), task, pair.before)
    among_old = picked == context.rows(task, "test").targets
    fits = [x for name, x in trial.items() if name.startswith("mixtures")]
    shares = torch.stack([causes(_anchored(x, before, among_old), after) for x in fits])
    values = dict(zip(CAUSES, shares.unbind(2), strict=True))
    values["features"] = values["rotation"] + values["fading"]
    values["lost"] = (before.double() - after.double()).expand(2, -1)
    values["rotation_over_fading"] = values["rotation"] - values["fading"]
    contested = ("fading", "rotation", "rotation_over_fading")
    values = {name: x if name in contested else x[:2] for name, x in values.items()}
    row: dict[str, Any] = {
        "accuracy_before": float(before.double().mean()),
        "accuracy_after": float(after.double().mean()),
        "accuracy_aligned": float(trial["aligned"].double().mean()),
        "spliced_before": float(trial["spliced"][:, 0].double().mean()),
        "spliced_after": float(trial["spliced"][:, 1].double().mean()),
    }
    ends = intervals(torch.cat(list(values.values())).T, pair.context.seed)
    for (name, x), (low, high) in zip(
        values.items(), ends.split([len(x) for x in values.values()], 1), strict=True
    ):
        means = x.mean(1)
        row[name], row[f"{name}_spread"] = float(means[:2].mean()), float(means.max() - means.min())
        row[f"{name}_low"], row[f"{name}_high"] = float(low.min()), float(high.max())
    return row


def _anchored(mixed: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Rounding can flip an image that lies on the boundary. Where a pure mixture differs from its
    real checkpoint, the real outcome stands, also in each mixture that computed the same thing."""
    mixed = mixed.movedim(0, -1)
    idle = [bool((mixed.select(swap, 0) == mixed.select(swap, 1)).all()) for swap in range(5)]
    anchored = mixed.clone()
    for end, real in enumerate((before, after)):
        for corner in product(*((0, 1) if same and not all(idle) else (end,) for same in idle)):
            anchored[corner] = real
    return anchored


def dictionary_row(
    fit: Dictionary, ranking: Ranking, trial: Mapping[str, Tensor], least: Thresholds
) -> dict[str, Any]:
    """A dictionary's size and error, and how much rests on its background."""
    fvu = (trial["error"].sum(0) / trial["energy"].sum(0)).tolist()
    blame, variance = ranking.blame_own[-1], ranking.variance
    return {
        "design": "TopK" if fit.coder.kind == "topk" else "components",
        "latents": len(fit.coder.bias),
        "features": fit.size,
        "background": len(fit.live) - fit.size,
        "dead": 1 - len(fit.live) / len(fit.coder.bias),
        "l0": float(trial["firing"].sum(1).mean()),
        "fvu": float(pd.Series(fvu).mean()),
        "fvu_before": fvu[0],
        "fvu_after": fvu[1],
        "background_variance": float(variance[fit.size :].sum() / variance.sum()),
        "features_blame_own": float(blame[: fit.size].sum()),
        "background_blame_own": float(blame[fit.size :].sum()),
        **{f"least_{name}": value for name, value in vars(least).items()},
    }


def restoration_table(pair: Pair, ranking: Ranking, trial: Mapping[str, Tensor]) -> pd.DataFrame:
    """Accuracy against the number of features edited; the random control is a mean over draws."""
    scores = trial["edits"].double().mean(0).tolist()
    rows = [
        (e.kind, e.order, e.count, x) for e, x in zip(edits(pair, ranking), scores, strict=True)
    ]
    for kind, s in (("restore", pair.after), ("damage", pair.before)):
        untouched = float(pair.context.right(s, pair.task).double().mean())
        rows += [(kind, order, 0, untouched) for order in ("blame", "own", "variance", "random")]
    table = pd.DataFrame(rows, columns=["edit", "order", "features", "accuracy"])
    return table.groupby(["edit", "order", "features"], as_index=False).mean()


def image_table(pair: Pair, ranking: Ranking, trial: Mapping[str, Tensor]) -> pd.DataFrame:
    """Each test image's outcome and margin at both checkpoints, and the feature most to blame."""
    context, rows = pair.context, pair.context.rows(pair.task, "test")
    table: dict[str, Any] = {"id": rows.ids, "label": rows.labels}
    for name, s in zip(("before", "after"), pair.ends, strict=True):
        table[f"right_{name}"] = context.right(s, pair.task)
        table[f"margin_{name}"] = context.margins(s, pair.task)
    table["predicted_after"] = context.predictions(pair.after, pair.task)
    # A first column of zeros stands for "no feature", which shows as -1.
    worst = torch.nn.functional.pad(trial["blame"], (1, 0)).max(1)
    table["feature"], table["feature_blame"] = worst.indices - 1, worst.values
    mean = ranking.mean.mean(0).cpu()
    rates = torch.where(mean > 0, ranking.blame[-1].cpu() / mean, 0)
    table["exposure"] = trial["latents 0"] @ rates - table["margin_before"]
    return pd.DataFrame({name: column.numpy() for name, column in table.items()})


def confusion_table(pair: Pair, images: pd.DataFrame, trial: Mapping[str, Tensor]) -> pd.DataFrame:
    """For each old class, the images that went from right to wrong: how many, what most are now
    taken for, the features to blame for those, and the rows of those whose margin fell most."""
    layout, found = pair.context.layout, []
    forgotten = images[images.right_before & ~images.right_after]
    for label, group in forgotten.groupby("label"):
        taken = group.predicted_after.value_counts()
        worst = group.loc[(group.margin_after - group.margin_before).nsmallest(8).index]
        blame = trial["blame"][group.index.tolist()].mean(0)
        found.append(
            {
                "class": layout.names[label],
                "images": int((images.label == label).sum()),
                "forgotten": len(group),
                "taken_for": layout.name(int(taken.index[0]), pair.task),
                "taken_for_count": int(taken.iloc[0]),
                "features": [
                    f for f in blame.argsort(descending=True)[:3].tolist() if blame[f] > 0
                ],
                "rows": worst.index.tolist(),
                "rows_taken_for": [
                    layout.name(output, pair.task) for output in worst.predicted_after.tolist()
                ],
            }
        )
    return pd.DataFrame(found)
