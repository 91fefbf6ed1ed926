"""Time the analyses against the usual recipes, and compare their answers."""

import argparse
from pathlib import Path
from typing import Any

import recipes
import timm
import torch
from stopwatch import Timed, timed
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import cl_interp
from cl_interp.analyses import probes
from cl_interp.analyses.ftle import ftle
from cl_interp.analyses.ntk import HeadKernel, NetworkKernel


def show(what: str, ours: Timed, peer: Timed, difference: str) -> None:
    times = f"{ours.seconds:.2f} s against {peer.seconds:.2f} s, {peer.seconds / ours.seconds:.1f}x"
    print(f"{what}: {times}; {difference}")


def probe_matrix(context: cl_interp.Context) -> None:
    """One probe for each checkpoint of a class-incremental run, scored on each task learned."""

    def data(i: int, split: Any) -> list[tuple[Tensor, Tensor]]:
        tasks = range(i + 1)
        return [(context.activations(i, j, split), context.rows(j, split).targets) for j in tasks]

    train = [
        list(map(torch.cat, zip(*data(i, "train"), strict=True))) for i in context.layout.tasks
    ]
    test = [data(i, "test") for i in context.layout.tasks]

    def ours() -> list[float]:
        heads = zip((probes.fit_probe(h, y) for h, y in train), test, strict=True)
        return [
            float((f(h).argmax(1) == y).double().mean()) for f, tasks in heads for h, y in tasks
        ]

    def peer(solver: str) -> list[float]:
        models = zip((recipes.probe(h, y, solver) for h, y in train), test, strict=True)
        return [m.score(h.numpy(), y.numpy()) for m, tasks in models for h, y in tasks]

    mine = timed(ours)
    # Newton's method on the full Hessian is too slow for many classes.
    few = sum(map(len, context.layout.classes)) <= 20
    for solver in ["lbfgs", "newton-cg", "newton-cholesky"] if few else ["newton-cg"]:
        # Its two thread pools fight for a few cores, so it also gets a run with one thread in each.
        with threadpool_limits(1):
            runs = [timed(peer, solver)]
        if few and solver != "lbfgs":
            runs.append(timed(peer, solver))
        theirs = min(runs, key=lambda run: run.seconds)
        worst = 100 * max(abs(a - b) for a, b in zip(mine.result, theirs.result, strict=True))
        show(f"probes, {solver}", mine, theirs, f"at most {worst:.2f} points apart")


def exponents(_: cl_interp.Context) -> None:
    """Untrained networks of width 512, whose flat spectra are the hard case for an iteration."""
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.ReLU())]
    networks = {
        "MLP": (nn.Sequential(nn.Flatten(), nn.Linear(3072, 512), nn.ReLU(), *layers), 64),
        "ResNet-18": (timm.create_model("resnet18", num_classes=0, zero_init_last=False), 32),
    }

    for name, (model, images) in networks.items():
        inputs = torch.randn(images, 3, 32, 32)
        model.eval().requires_grad_(False)
        ftle(model, inputs[:2]), recipes.stretches(model, inputs[:1])
        mine, theirs = timed(ftle, model, inputs), timed(recipes.stretches, model, inputs)
        worst = (mine.result.values.exp() / theirs.result - 1).abs().max()
        show(f"FTLE, {name}, {images} images", mine, theirs, f"σ at most {worst:.2%} apart")


def network_forecast(context: cl_interp.Context) -> None:
    """The last boundary of a run, with as many old images as new ones."""
    now = context.layout.tasks[-2]
    model = context.network(now).model
    kernel = NetworkKernel(model, tolerance=1e-3)

    def peer(old: Tensor, new: Tensor, residuals: Tensor, ridge: float) -> Tensor:
        a, b = recipes.jacobians(model, old), recipes.jacobians(model, new)
        gram = recipes.kernel(b, b) + ridge * torch.eye(residuals.numel())
        return -recipes.kernel(a, b) @ torch.linalg.solve(gram, residuals.flatten().double())

    def problem(images: int) -> tuple:
        old, new = (context.inputs(task, "train", range(images)) for task in (now, now + 1))
        outputs, targets = kernel.outputs(new), context.rows(now + 1, "train").targets[:images]
        trace = sum(j.square().sum() for j in recipes.jacobians(model, new[:8]))
        ridge = 0.1 * float(trace) / outputs[:8].numel()
        return old, new, outputs - nn.functional.one_hot(targets, outputs.shape[1]), ridge

    kernel.forecast(*problem(2)), peer(*problem(2))
    # Ours all run first, so that memory which the recipe leaves behind is not counted against them.
    ours = {images: timed(kernel.forecast, *problem(images)) for images in (128, 256, 1024)}
    for images, mine in ours.items():
        what = f"network forecast, {images} images"
        if images > 256:
            print(f"{what}: {mine.seconds:.2f} s; {mine.gigabytes:.1f} GB")
            continue
        theirs = timed(peer, *problem(images))
        error = (mine.result.flatten() - theirs.result).norm() / theirs.result.norm()
        memory = f"{mine.gigabytes:.1f} against {theirs.gigabytes:.1f} GB"
        show(what, mine, theirs, f"{memory}; {error:.2%} apart")


def head_forecast(_: cl_interp.Context) -> None:
    """50,000 old and 50,000 new images of random features, and 100 classes."""
    for width in (128, 768):
        old, new, residuals = (torch.randn(50_000, size) for size in (width, width, 100))
        found = timed(HeadKernel(100).forecast, old, new, residuals)
        print(f"head forecast, width {width}: {found.seconds:.2f} s")


JOBS = {job.__name__: job for job in (probe_matrix, exponents, network_forecast, head_forecast)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", type=Path, help="a class-incremental run from examples/split_cifar/train.py"
    )
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    for name in args.only:
        JOBS[name](cl_interp.record(args.run / "study.toml", args.run / "out"))


if __name__ == "__main__":
    main()
