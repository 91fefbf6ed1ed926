"""The exponents of sampled test images at each checkpoint. Each batch is kept as it ends."""

from functools import cache, lru_cache, partial

import pandas as pd
import torch
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.analyses.ftle.exponents import ftle
from cl_interp.analyses.ftle.units import dead_units, feature_rank
from cl_interp.analyses.samples import sampled_test_rows
from cl_interp.progress import progress
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings
from cl_interp.store.site import Site

_KEPT_EVERY = 256


def compute(
    context: Context, site: str, images: int, tolerance: float, every_task: bool
) -> Findings:
    """The tables `images` and `checkpoints`."""
    tasks, pairs = context.layout.tasks, context.manifest.pairs
    cells = [
        (checkpoint, task)
        for checkpoint in tasks
        for task in range(checkpoint + 1)
        if every_task or task in (0, checkpoint) or (task, checkpoint) in pairs
    ]
    sample = cache(lambda task: sampled_test_rows(context, task, images))
    network_of = lru_cache(maxsize=1)(context.network)

    def exponents(checkpoint: int, task: int, rows: Tensor) -> dict[str, Tensor]:
        network = network_of(checkpoint, task)
        inputs = network.placed(context.inputs(task, "test", rows.tolist()))
        # Two graphs of the whole network are held, where a plain pass holds one layer.
        batch_size = max(2, network.batch_size // 4)
        found = ftle(network.upto(site), inputs, tolerance=tolerance, batch_size=batch_size)
        return {"ids": context.rows(task, "test").ids[rows], **vars(found)}

    parts, scales = [], _scales(context, site)
    total = sum(len(sample(task)) for _, task in cells)
    with progress(None, "Finding Lyapunov exponents", "images", total) as bar:
        for checkpoint, task in cells:
            test = context.rows(task, "test")
            right = context.right(checkpoint, task)
            for rows in sample(task).split(_KEPT_EVERY):
                key = "ftle", checkpoint, task, site, tolerance, rows
                found = context.cached(key, partial(exponents, checkpoint, task, rows))
                columns = {
                    "id": found["ids"],
                    "label": test.labels[rows],
                    "ftle": found["values"],
                    "converged": found["converged"],
                    "right": right[rows],
                }
                values = {name: column.numpy() for name, column in columns.items()}
                parts.append(
                    pd.DataFrame(
                        {"site": site, "checkpoint": checkpoint, "task": task} | values
                    ).assign(scale=scales[checkpoint])
                )
                bar.update(len(rows))
    return Findings({"images": pd.concat(parts, ignore_index=True), "checkpoints": _units(context)})


def _scales(context: Context, site: str) -> list[float]:
    """The site's growth since the first checkpoint that the later layers undo, as in the
    account."""
    tasks = context.layout.tasks
    if site not in context.manifest.sites or len(tasks) == 1:
        return [1.0] * len(tasks)
    coordinates = Pair(Site(context, site, context.loaded), 0, tasks[-1]).coordinates
    return [coordinates[checkpoint].scale for checkpoint in tasks]


def _units(context: Context) -> pd.DataFrame:
    """The head's input at each checkpoint, on the test images of the task just learned."""
    rows = []
    for task in context.layout.tasks:
        h = context.activations(task, task, "test")
        dead = float(dead_units(h).double().mean()) if len(h) > 1 else torch.nan
        rows.append((task, h.shape[1], feature_rank(h), dead))
    return pd.DataFrame(rows, columns=["checkpoint", "width", "effective_rank", "dead"])
