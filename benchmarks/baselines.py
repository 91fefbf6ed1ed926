"""What each stage of a task-incremental study would take by its usual recipe.

A whole study would take hours, so each recipe is timed on a sample of its work and multiplied up.
"""

import time
import warnings
from collections.abc import Iterable
from statistics import fmean

import datasets
import numpy as np
import recipes
import torch
from stopwatch import timed
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from cl_interp import Context
from cl_interp.analyses.probes import fit_probe
from cl_interp.dictionaries.components import MAX_ROTATED
from cl_interp.dictionaries.fitting import ROWS
from cl_interp.dictionaries.pair import pairs
from cl_interp.dictionaries.sample import MAX_AXES
from cl_interp.dictionaries.sparse import MAX_LATENTS, QUICK_STEPS

MEAN, STD = [0.5] * 3, [0.25] * 3
EVALUATIONS = 32 * 3 + 2 * 7 * 13
"""An account's mixtures under three dictionaries, and its restorations and damages."""


@torch.no_grad()
def forward_passes(context: Context, data: str) -> dict[str, float]:
    """Recording, and accounts by patching the site in a full forward pass."""
    model, tasks = context.network(0).model, context.layout.tasks
    inputs = torch.cat([context.inputs(0, split) for split in ("train", "test")]).to(context.device)

    def per_image(batches: Iterable[Tensor]) -> float:
        start, rows = time.perf_counter(), 0
        while time.perf_counter() - start < 2:
            rows += sum(len(model(x.to(context.device)).cpu()) for x in batches)
        return (time.perf_counter() - start) / rows

    steps = v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    )

    def collate(rows: list[dict]) -> Tensor:
        return torch.stack([steps(row["img"]) for row in rows])

    loader = DataLoader(datasets.load_dataset(data, split="test[:2048]"), 256, collate_fn=collate)
    bare = min(per_image(inputs.split(size)) for size in (128, 256, 1024))
    passes, tested = len(inputs) * len(tasks) ** 2, len(context.rows(0, "test")) * (len(tasks) - 1)
    return {
        "record: a DataLoader loop": per_image(loader) * passes,
        "record: forward passes alone": bare * passes,
        "accounts: patched forward passes": bare * tested * EVALUATIONS,
    }


def dictionaries(context: Context) -> dict[str, float]:
    """The middle pair: components of the whole and of each half, and each checkpoint's directions;
    and the pipeline's three short TopK fits."""
    everything = pairs(context)
    pair, count = everything[len(everything) // 2], len(context.rows(0, "train"))
    images = pair.select([pair.task], "train", 2 * ROWS)
    images |= pair.select(pair.span[1:], "train", min(2 * ROWS, 4 * count))

    rows = pair.rows("train", images).flatten(1).cpu()

    def components() -> None:
        samples = (x.numpy() for x in (rows, rows[::2], rows[1::2]))
        with warnings.catch_warnings(action="ignore"):  # FastICA seldom converges
            latents, *_ = [recipes.components(x, MAX_ROTATED) for x in samples]
        seen = torch.cat([pair.stored(s, "train", images)[:, 0] for s in pair.span], 1)
        np.linalg.lstsq(latents, seen.cpu().numpy())

    def topk() -> None:
        latents = min(len(rows) // 32, MAX_LATENTS)
        for half in (rows[::2], rows[1::2]):
            recipes.topk(half[:, :MAX_AXES], latents, round(latents**0.5 / 2), QUICK_STEPS)
        recipes.topk(rows[::2, :MAX_AXES], 128, 16, QUICK_STEPS)

    recipes.topk(rows, 16, 2, steps=1)  # the optimiser's first step imports its compiler
    dense, sparse = (timed(work).seconds * len(everything) for work in (components, topk))
    return {"crosscode: FastICA and lstsq": dense, "crosscode: those, and TopK": dense + sparse}


def heads(context: Context) -> dict[str, float]:
    """Collapse and a probe for each task that each checkpoint has learned."""
    tasks = context.layout.tasks
    cells = [(tasks[-1], 0), (tasks[-1], tasks[-1]), (len(tasks) // 2, 1)]
    seconds: dict[str, list[float]] = {}
    for checkpoint, task in cells:
        h, y = context.activations(checkpoint, task, "train"), context.rows(task, "train").targets
        others = torch.cat([context.activations(checkpoint, j, "test") for j in tasks])
        ours = fit_probe(h, y)(others).argmax(1).numpy()
        with threadpool_limits(1):  # its two thread pools fight for a few cores
            default = min(timed(recipes.probe, h, y, x).seconds for x in ("lbfgs", "newton-cg"))
            for tol in (1e-4, 1e-5, 1e-6, 1e-7):
                converged = timed(recipes.probe, h, y, "newton-cg", tol)
                if (converged.result.predict(others.numpy()) == ours).mean() >= 0.98:
                    break
        found = {
            "collapse: NumPy": timed(recipes.collapse, h.numpy(), y.numpy()).seconds,
            "probes: scikit-learn, default tolerance": default,
            "probes: scikit-learn, converged": converged.seconds,
        }
        for name, value in found.items():
            seconds.setdefault(name, []).append(value)
    return {name: fmean(x) * len(tasks) * (len(tasks) + 1) / 2 for name, x in seconds.items()}


@sdpa_kernel(SDPBackend.MATH)
def derivatives(context: Context, exponents: int, images: int = 128) -> dict[str, float]:
    """So many FTLEs; and at each boundary the kernels of the new task's outputs with themselves
    and with one old task's, where the pipeline forecasts up to five and also finds modes."""
    network, outputs = context.network(0), slice(len(context.layout.classes[0]))
    inputs = network.placed(context.inputs(0, "train", range(8)))
    recipes.stretches(network.upto("features"), inputs[:1])
    stretches = timed(recipes.stretches, network.upto("features"), inputs).seconds / len(inputs)
    recipes.jacobians(network.model, inputs[:1], outputs)
    jacobians = timed(recipes.jacobians, network.model, inputs, outputs)
    kernel = timed(recipes.kernel, jacobians.result, jacobians.result)
    blocks = images / len(inputs)
    boundary = 2 * blocks * jacobians.seconds + 2 * blocks**2 * kernel.seconds
    return {
        "ftle: Jacobians and SVD": stretches * exponents,
        "ntk: contracted Jacobians": boundary * (len(context.layout.tasks) - 1),
    }
