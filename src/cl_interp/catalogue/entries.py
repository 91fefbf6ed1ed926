"""A site's features on the test images of all tasks, as one long table."""

from collections.abc import Mapping

import pandas as pd
from torch import Tensor

from cl_interp.attribution.on_images import OnImages


def entry_table(seen: Mapping[int, OnImages]) -> pd.DataFrame:
    """A row for each image, as its `task` and `row`, and each `feature` that fires on it: its
    `value`, and its `blame` for the fall in that image's margin."""

    def entries(sparse: Tensor, name: str) -> pd.DataFrame:
        row, feature = sparse.indices().int().numpy()
        return pd.DataFrame({"row": row, "feature": feature, name: sparse.values().numpy()})

    parts = [
        entries(x.latents, "value").merge(entries(x.blame, "blame"), "left").assign(task=task)
        for task, x in seen.items()
    ]
    return pd.concat(parts, ignore_index=True).query("value > 0")


def largest(table: pd.DataFrame, column: str, within: str | list[str], count: int) -> pd.DataFrame:
    """The rows with the `count` largest values of a column in each group, largest first."""
    return table.sort_values(column, ascending=False, kind="stable").groupby(within).head(count)
