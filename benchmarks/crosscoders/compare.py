"""Compare `crosscoders` with sae-lens and sparsify, on the GPU if there is one.

`steps` gives step time and peak memory by shape. `error` tunes each peer's learning rate on
recorded activations, and then finds how soon this package reaches the best peer's error.
"""

import argparse
import gc
import multiprocessing
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from itertools import count
from typing import Any

import psutil
import torch
from safetensors.torch import load_file
from torch import Tensor
from trainers import PEERS, Ours, Size

from crosscoders.scaling import fit_scaling
from crosscoders.steps import fastest_dtype

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = [  # checkpoints, width, latents, k, batch
    "2,192,1536,16,1024",
    "5,192,3072,32,1024",
    "2,768,6144,32,1024",
    "2,768,12288,32,4096",
    "2,192,1536,8,256",
    "2,192,1536,64,1024",
    "3,320,5000,24,512",
    "2,384,6144,64,2048",
]


def seconds(work: Callable[[], object]) -> float:
    """Wall time, until the device has finished."""
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def step_time(advance: Callable[[int], object], budget: float) -> float:
    """Milliseconds a step: the median of three rounds, after one more. They take about `budget`
    seconds in all."""
    advance(1)
    steps = max(1, min(90, int(budget / 4 / seconds(lambda: advance(1)))))
    if steps > 1:  # The first steps wait for fresh memory.
        advance(steps)
    return 1e3 * statistics.median(seconds(lambda: advance(steps)) for _ in range(3)) / steps


def measure(
    name: str, shape: str, budget: float, kind: str, precision: str | None
) -> tuple[float, float]:
    """(milliseconds a step, peak megabytes from set-up to the finished dictionary)."""
    checkpoints, width, *numbers = map(int, shape.split(","))
    size = Size(*numbers, kind, precision)
    x = torch.randn(16384, checkpoints, width, device=DEVICE)
    if DEVICE.type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated
    else:
        before = psutil.Process().memory_info().rss
        peak = lambda: 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # noqa: E731
    trainer = PEERS.get(name, Ours)(x, size, 400, 3e-4)
    milliseconds = step_time(trainer.advance, budget)
    trainer.finish()
    return milliseconds, (peak() - before) / 1e6


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """On a CPU, peak memory can only be read for a whole process."""
    if DEVICE.type == "cuda":
        return function(*args)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def compare_steps(args: argparse.Namespace) -> None:
    names = [*args.peers, "crosscoders"]
    row("shape", *(f"{name} (ms, MB)" for name in names), "speed-up")
    precision = "float32" if args.float32 else None
    for shape in args.shapes:
        results = [
            isolated(measure, name, shape, args.seconds, args.kind, precision) for name in names
        ]
        *peers, ours = (milliseconds for milliseconds, _ in results)
        cells = (f"{milliseconds:.4g}, {megabytes:.0f}" for milliseconds, megabytes in results)
        row(shape, *cells, f"{min(peers) / ours:.1f}")


def run(
    name: str, x: Tensor, test: Tensor, size: Size, steps: int, rate: Any
) -> tuple[float, float]:
    """Train anew, print the quality on `test`, and return (unexplained variance, seconds)."""
    trained = []

    def train() -> None:
        trained.append(PEERS.get(name, Ours)(x, size, steps, rate))
        trained[0].advance(steps)
        trained[0].finish()

    took = seconds(train)
    with torch.no_grad():
        guess, latents = trained[0].reconstruct(test)
    target, fired = test.flatten(1), latents > 0
    fvu = float((guess - target).square().sum() / (target - target.mean(0)).square().sum())
    l0, dead = fired.sum() / len(test), (~fired.any(0)).float().mean()
    dense = int((fired.float().mean(0) > 0.1).sum())
    row(
        name,
        rate or "default",
        steps,
        f"{fvu:.5f}",
        f"{l0:.1f}",
        f"{dead:.1%}",
        dense,
        f"{took:.3g}",
    )
    return fvu, took


def compare_error(args: argparse.Namespace) -> None:
    x = load_file(args.tokens)["tokens"].to(DEVICE)
    x = fit_scaling(x[:4096]).apply(x).view(x.shape) * x[0].numel() ** 0.5
    x, test = x[: -len(x) // 10], x[-len(x) // 10 :]
    size = Size(args.latents, args.k, args.batch)
    given = dict(pair.split("=") for pair in args.tuned)
    for name in [*args.peers, "crosscoders"]:  # Nobody is charged for loading or compiling kernels.
        PEERS.get(name, Ours)(x, size, 100, 1e-3).advance(2)

    row("trainer", "rate", "steps", "fvu", "L0", "dead", "dense", "seconds")
    best = {}
    for name in args.peers:
        rates = [float(given[name])] if name in given else args.rates
        runs = [run(name, x, test, size, args.steps, rate) for rate in rates]
        best[name] = min((*x, rate) for x, rate in zip(runs, rates, strict=True) if x[0] < 1)
    winner = min(best, key=best.__getitem__)
    goal, theirs, rate = best[winner]
    for rung in count():
        fvu, ours = run("crosscoders", x, test, size, round(args.steps * 2 ** (rung / 2 - 3)), None)
        if fvu <= goal or ours > theirs:
            break
    verdict = "reached" if fvu <= goal else "had not reached"
    print(f"\n{winner}: {goal:.5f} in {theirs:.3g} s; crosscoders {verdict} that in {ours:.3g} s.")
    if args.longer:
        run(winner, x, test, size, args.longer, rate / 2)
        run("crosscoders", x, test, size, args.longer, None)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    steps, error = commands.add_parser("steps"), commands.add_parser("error")
    for command, function in ((steps, compare_steps), (error, compare_error)):
        command.set_defaults(function=function)
        command.add_argument("--peers", nargs="*", default=[*PEERS], choices=[*PEERS])
    steps.add_argument(
        "--shapes", nargs="+", default=SHAPES, help="checkpoints,width,latents,k,batch"
    )
    steps.add_argument("--seconds", type=float, default=2.0, help="to time each trainer for")
    steps.add_argument("--kind", default="topk", choices=["topk", "jumprelu", "matryoshka"])
    steps.add_argument(
        "--float32", action="store_true", help="as on a CPU without bf16; name fp32 peers too"
    )
    error.add_argument(
        "tokens", help="a safetensors file with `tokens`: (rows, checkpoints, width)"
    )
    error.add_argument("--latents", type=int, default=6144)
    error.add_argument("--k", type=int, default=32)
    error.add_argument("--batch", type=int, default=1024)
    error.add_argument("--steps", type=int, default=400, help="that each peer takes")
    error.add_argument(
        "--longer", type=int, help="steps of a last run; the peer's at half its rate"
    )
    error.add_argument("--rates", nargs="+", type=float, default=[2.5e-4 * 2**i for i in range(8)])
    error.add_argument(
        "--tuned", nargs="+", default=[], metavar="PEER=RATE", help="skips its sweep"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"On {DEVICE}, whose fastest type is {fastest_dtype(DEVICE)}.")
    args.function(args)


if __name__ == "__main__":
    main()
