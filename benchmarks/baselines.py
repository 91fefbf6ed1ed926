"""What each stage of a task-incremental study would take by its usual recipe.

A whole study would take hours, so each recipe is timed on a sample of its work and multiplied up.
"""

import time
from collections.abc import Iterable
from statistics import fmean

import datasets
import recipes
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from stopwatch import timed
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from cl_interp import Context
from cl_interp.analyses.probes import fit_probe
from cl_interp.dictionaries.stage import ROWS
from cl_interp.store.site import studied_sites
from crosscoders.pooling import FITS, K

MEAN, STD = [0.5] * 3, [0.25] * 3
COALITIONS, INTERVENTIONS = 8, 2 * 8 * 13 + 10
"""The evaluations of an account, and those that restore and damage its features."""
PENALTIES = [10.0**n for n in range(-3, 4)]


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
    later, earlier = (context.activations(s, 0, "train").numpy() for s in (tasks[-1], 0))
    maps = timed(RidgeCV(PENALTIES).fit, later, earlier).seconds * (len(tasks) - 1)
    return {
        "record: a DataLoader loop": per_image(loader) * passes,
        "record: forward passes alone": bare * passes,
        "accounts: patched forward passes": bare * tested * COALITIONS,
        "accounts: the same, with ridge maps": bare * tested * COALITIONS + maps,
        "depth: patched forward passes": bare
        * tested
        * COALITIONS
        * len(getattr(model, "blocks", ())),
        "features: patched forward passes": bare * tested * INTERVENTIONS,
    }


def dictionaries(context: Context) -> dict[str, float]:
    """The fits of the pipeline's three pools, at the same sizes, on scikit-learn's principal axes.
    It leaves out denoising, pooling, distillation and probes."""
    (site,), seconds = studied_sites(context), 0.0
    images = site.select(context.layout.tasks, "train", ROWS)
    rows = torch.cat([site.stored(s, "train", images).values[:, 0] for s in site.checkpoints], 1)
    recipes.topk(rows[:, :16], 16, 2, steps=1)  # the optimiser's first step imports its compiler
    for sample, pools in ((rows.cpu(), 1), (rows[::2].cpu(), 2)):
        size = round(2 * len(sample) ** 0.5)
        axes = timed(PCA(min(size, sample.shape[1])).fit_transform, sample.numpy())
        fit = timed(recipes.topk, torch.from_numpy(axes.result), size, K, 2 * size)
        seconds += pools * (axes.seconds + (FITS + 2) * fit.seconds)
    return {"crosscode: PCA and TopK fits": seconds}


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
