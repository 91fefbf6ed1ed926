"""Classes: their accuracy through the run, and the features that fire on and support them."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from cl_interp.attribution.on_images import OnImages
from cl_interp.catalogue.entries import largest
from cl_interp.store.outcomes import outcomes
from cl_interp.store.store import Store
from cl_interp.study.layout import Layout

CLASS = ["task", "label"]
"""A class is known by both, so each domain has classes of its own."""
SHOWN, NAMED = 6, 3
NAMING_SHARE, ABOVE_EVEN = 0.15, 1.5
"""A class names a feature if it has this share of its activation, and so many times an even one."""
UNSPECIFIC = "many classes"


def class_table(store: Store) -> pd.DataFrame:
    """A row for each class: its `accuracy` at each checkpoint from its own on, how many of its
    `images` were `forgotten`, and what most of those are `taken_for`."""
    layout, rows = store.layout, []
    for task in store.manifest.distinct_tasks:
        labels, later = store.rows(task, "test").labels, store.manifest.later(task)
        found = {s: outcomes(store, s, task) for s in layout.tasks[task:]}
        for label in layout.classes[task]:
            own = labels == label
            taken = found[later].predictions[own & found[task].right & ~found[later].right]
            usual = int(taken.mode().values) if len(taken) else None
            accuracy = [float(x.right[own].double().mean()) for x in found.values()]
            rows.append(
                {
                    "task": task,
                    "label": label,
                    "images": int(own.sum()),
                    "accuracy": [np.nan] * task + accuracy,
                    "before": accuracy[0],
                    "after": accuracy[later - task],
                    "forgotten": len(taken),
                    "taken_for": None if usual is None else layout.label(usual, task),
                    "taken_for_count": 0 if usual is None else int((taken == usual).sum()),
                }
            )
    return pd.DataFrame(rows).astype({"taken_for": "Int64"})


def firing_table(store: Store, entries: pd.DataFrame) -> pd.DataFrame:
    """For each feature and class on which it fires: the share of the class's test images that it
    `fires` on, and the class's `share` of its activation, with all classes counting alike."""
    images = pd.concat(
        pd.DataFrame({"task": task, "label": store.rows(task, "test").labels.numpy()})
        for task in store.manifest.distinct_tasks
    ).reset_index(names="row")
    images["weight"] = 1 / images.groupby(CLASS).row.transform("size")
    table = entries.merge(images, on=["task", "row"]).eval("share = weight * value")
    table = table.groupby(["feature", *CLASS], as_index=False)[["weight", "share"]].sum()
    table["share"] /= table.groupby("feature").share.transform("sum")
    return table.rename(columns={"weight": "fires"})


def feature_names(firing: pd.DataFrame, layout: Layout, tasks: int) -> pd.Series:
    """By feature, the classes that it mostly fires on, and its domain if it keeps to one."""
    by_label = firing.groupby(["feature", "label"], as_index=False).share.sum()
    least = min(max(NAMING_SHARE, ABOVE_EVEN / len(layout.names)), 1)
    leading = largest(by_label[by_label.share >= least - 1e-6], "share", "feature", NAMED)
    names = leading.label.map(layout.names).groupby(leading.feature).agg(", ".join)
    names = names.map(lambda name: f"class {name}" if name.split(",")[0].isdigit() else name)
    names = names.reindex(firing.feature.unique(), fill_value=UNSPECIFIC)
    if layout.scenario == "domain" and tasks > 1:
        by_task = firing.groupby(["feature", "task"], as_index=False).share.sum()
        for row in by_task[by_task.share >= max(ABOVE_EVEN / tasks, 0.51)].itertuples():
            names[row.feature] += f" in task {row.task}"
    return names


def support_table(layout: Layout, seen: Mapping[int, OnImages]) -> pd.DataFrame:
    """A feature's mean part of a class's margin, `before` and `after`, where that is among the
    feature's or the class's largest, or its `fall` among the class's largest."""
    parts = []
    for task, found in seen.items():
        before, after = found.class_support.numpy()
        place, feature = np.nonzero((before > 0) | (before > after))
        columns = {"before": before[place, feature], "after": after[place, feature]}
        label = np.array(layout.classes[task])[place]
        parts.append(pd.DataFrame({"feature": feature, "task": task, "label": label, **columns}))
    table = pd.concat(parts, ignore_index=True).eval("fall = before - after")
    helping, falling = table[table.before > 0], table[table.fall > 0]
    kept = [
        largest(helping, "before", "feature", SHOWN),
        largest(helping, "before", CLASS, SHOWN),
        largest(falling, "fall", CLASS, SHOWN),
    ]
    return pd.concat(kept).drop_duplicates(["feature", *CLASS])
