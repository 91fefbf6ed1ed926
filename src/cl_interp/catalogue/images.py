"""The test images that the report keeps, and what each checkpoint makes of them."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
import pandas as pd
import torch

from cl_interp.catalogue.entries import largest
from cl_interp.catalogue.tokens import token_table
from cl_interp.data.images import webp
from cl_interp.data.sampling import shuffled
from cl_interp.store.outcomes import outcome_table, outcomes
from cl_interp.store.store import Store

IMAGE = ["task", "row"]
"""An image is known by its task, and its position in that task's test split."""
MOST_IMAGES, PICTURE_BYTES = 6000, 9_000_000
TOP, BANDS, PER_BAND = 8, 4, 4
"""A feature's examples are its top ones, and some from each of the equal bands of its range."""


def kept_images(
    store: Store, entries: Sequence[pd.DataFrame], needed: pd.DataFrame
) -> pd.DataFrame:
    """All test images if they fit the report. Otherwise the `needed` ones, and then, rank by rank,
    each feature's top images, each class's most forgotten ones, and random ones of each class."""
    ranked = [needed.reindex(columns=IMAGE).assign(rank=-1)]
    per_rank = 200 if store.layout.vocabulary else 4
    for table in entries:
        top = largest(table, "value", "feature", TOP)
        ranked.append(top[IMAGE].assign(rank=top.groupby("feature").cumcount()))
    for task in store.manifest.distinct_tasks:
        table = outcome_table(store, task, store.manifest.later(task)).assign(task=task)
        table = table.reset_index(names="row").eval("change = margin_after - margin_before")
        forgotten = table[table.right_before & ~table.right_after].sort_values("change")
        if store.layout.vocabulary:  # Tokens have no classes to share the room among.
            forgotten, table = table.sort_values("change").assign(label=0), table.assign(label=0)
        for some in (forgotten, table.iloc[shuffled(len(table), store.seed).numpy()]):
            ranked.append(some[IMAGE].assign(rank=some.groupby("label").cumcount() / per_rank))
    order = pd.concat(ranked).sort_values("rank", kind="stable").drop_duplicates(IMAGE)
    count = max(_room(store), int((order["rank"] < 0).sum()))
    return order[IMAGE].head(count).astype(int).sort_values(IMAGE, ignore_index=True)


def _room(store: Store) -> int:
    if (pixels := store.thumbnails(0)) is None:
        return MOST_IMAGES
    return min(MOST_IMAGES, int(PICTURE_BYTES / fmean(len(webp(x)) for x in pixels[:32])))


def image_table(store: Store, images: pd.DataFrame) -> pd.DataFrame:
    """These images' `id`, `label`, and `picture` or `text`; and from their own checkpoint on, each
    one's `predicted` label and `margin`."""
    if store.layout.vocabulary:
        return token_table(store, images)
    layout, parts = store.layout, []
    for task, own in images.groupby("task"):
        rows, test, pixels = (
            own.row.tolist(),
            store.rows(int(task), "test"),
            store.thumbnails(int(task)),
        )
        found = [outcomes(store, s, int(task)) for s in layout.tasks[task:]]
        outputs, places = torch.stack([x.predictions[rows] for x in found], 1).unique(
            return_inverse=True
        )
        labels = torch.tensor([layout.label(output, int(task)) for output in outputs.tolist()])
        columns = {
            "id": test.ids[rows].numpy(),
            "label": test.labels[rows].numpy(),
            "picture": None if pixels is None else [webp(x) for x in pixels[rows]],
            "predicted": labels[places].tolist(),
            "margin": torch.stack([x.margins[rows] for x in found], 1).tolist(),
        }
        if texts := store.texts(int(task)):
            columns["text"] = [[texts[row]] for row in rows]
        parts.append(pd.DataFrame({"task": task, "row": rows, **columns}))
    return pd.concat(parts, ignore_index=True)


def example_table(entries: pd.DataFrame, kept: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each feature's examples among the kept images. `band` 0 is its top ones; the others are drawn
    at random from each part of its range, from the highest down."""
    peak = entries.groupby("feature").value.transform("max")
    table = entries.assign(band=(BANDS - np.ceil(BANDS * entries.value / peak) + 1).astype(int))
    table = table.merge(kept, on=IMAGE)[["feature", *IMAGE, "value", "band"]]
    top = largest(table, "value", "feature", TOP).assign(band=0)
    rest = table.drop(top.index).sample(frac=1, random_state=seed)
    examples = pd.concat([top, rest.groupby(["feature", "band"]).head(PER_BAND)])
    return examples.sort_values(["feature", "value"], ascending=[True, False], ignore_index=True)


def image_features(entries: Mapping[str, pd.DataFrame], images: pd.DataFrame) -> pd.DataFrame:
    """At each site, the largest and the most blamed features of these images."""
    count, parts = max(3, 8 // max(len(entries), 1)), []
    for site, table in entries.items():
        table = table.merge(images[IMAGE], on=IMAGE).assign(site=site)
        parts += [
            largest(table, "value", IMAGE, count),
            largest(table[table.blame > 0], "blame", IMAGE, count // 2 + 1),
        ]
    columns = [*IMAGE, "site", "feature", "value", "blame"]
    joined = pd.concat(parts) if parts else pd.DataFrame(columns=columns)
    return joined[columns].drop_duplicates(columns[:4], ignore_index=True)
