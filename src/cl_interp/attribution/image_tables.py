"""The tables about the old task's test images and classes."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.attribution.blame import Attribution
from cl_interp.attribution.observation import Observation
from cl_interp.store.outcomes import outcome_table, outcomes


def image_table(pair: Pair, attribution: Attribution, seen: Observation) -> pd.DataFrame:
    """Each test image's outcome and margin at both checkpoints, and the feature most to blame."""
    table = outcome_table(pair.store, *pair.ends, pair.metric)
    table["predicted_after"] = outcomes(pair.store, pair.after, pair.task).predictions.numpy()
    table["feature"], table["feature_blame"] = (x.numpy() for x in _largest(seen.blame.cpu()))
    mean = attribution.mean.mean(0)
    rates = torch.where(mean > 0, attribution.blame[-1] / mean, 0)
    table["exposure"] = (seen.latents @ rates[:, None])[:, 0].cpu().numpy() - table.margin_before
    return table


def _largest(sparse: Float[Tensor, "image feature"]) -> tuple[Tensor, Tensor]:
    """The column and value of each row's largest positive entry, or -1 and 0."""
    (row, column), values = sparse.indices(), sparse.values()
    largest = values.new_zeros(len(sparse)).scatter_reduce(0, row, values, "amax")
    holds = (values == largest[row]) & (values > 0)
    none = torch.full((len(sparse),), -1)
    return none.scatter_reduce(0, row[holds], column[holds], "amax"), largest


def confusion_table(pair: Pair, images: pd.DataFrame, seen: Observation) -> pd.DataFrame:
    """For each old class, the images that went from right to wrong: how many, what most are now
    taken for, the features to blame for those, and the rows of those whose margin fell most."""
    layout, found = pair.store.layout, []
    forgotten = images[images.right_before & ~images.right_after]
    for label, group in forgotten.groupby("label"):
        taken = group.predicted_after.value_counts()
        worst = group.loc[(group.margin_after - group.margin_before).nsmallest(8).index]
        blame = seen.blame.cpu().index_select(0, torch.tensor(group.index)).sum(0).to_dense()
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
