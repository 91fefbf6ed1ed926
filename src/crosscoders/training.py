"""Training one dictionary, or many at once."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from tqdm import tqdm

from crosscoders.activations import Activations
from crosscoders.config import STEERED, Config
from crosscoders.errors import ConfigError
from crosscoders.fit import Fit, finish_together, training_device
from crosscoders.model import Crosscoder

AT_ONCE = 16
"""How many fits share a GPU, or a CPU's step."""
SMALL = 2**19
"""The most weights in the encoder of a fit that shares a CPU's step with others."""


@dataclass(frozen=True)
class Report:
    """What a callback is told, every 50 steps and after the last."""

    step: int

    metrics: dict[str, float]
    """`fvu`, `l0` and `dead` on the held-out rows, and the `learning_rate`."""

    crosscoder: Callable[[], Crosscoder]
    """Returns a copy of the dictionary as it is at the time of the call."""


@contextmanager
def full_precision() -> Iterator[None]:
    """Float32, whatever autocast and default dtype the caller has set."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Neither autograd nor the caller's precision: the steps choose their own."""
    with torch.no_grad(), full_precision():
        yield


@plain_torch()
def train(
    activations: Activations,
    config: Config | None = None,
    *,
    start: Crosscoder | None = None,
    progress: bool = False,
    callback: Callable[[Report], object] | None = None,
    resume: str | PathLike[str] | None = None,
    save_every: float | int = 30,
    data_parallel: bool = False,
) -> Crosscoder:
    """Fit a crosscoder to a (samples, checkpoints, width) tensor, or an iterable of such batches.

    Args:
        start: Weights to begin from. The kind is still that of `config`.
        progress: Whether to show a progress bar.
        callback: Called with a `Report` as training goes on.
        resume: A folder for the training state. The same call made again goes on from there.
        save_every: Seconds between saves into `resume`.
        data_parallel: Whether to share each batch among the processes of `torchrun`. All of them
            make the same call and get the same result; only the first reports and saves.
    """
    config = config or Config()
    if data_parallel:
        _join_processes(training_device(config, data_parallel))
    fit = Fit(activations, config, start, None if resume is None else Path(resume), data_parallel)
    first = not data_parallel or distributed.get_rank() == 0
    schedule, saved = fit.schedule, time.monotonic()
    with tqdm(
        desc="Training", unit="step", initial=schedule.step, disable=not (progress and first)
    ) as bar:
        while not fit.done:
            fit.advance()
            metrics = fit.check(wanted=progress or callback is not None or data_parallel)
            bar.total = None if schedule.open else schedule.end
            bar.set_postfix(metrics, refresh=False)
            bar.update(schedule.step - bar.n)
            if first and not fit.done and time.monotonic() - saved >= save_every:
                fit.save()
                saved = time.monotonic()
            if first and callback is not None:
                metrics["learning_rate"] = fit.recipe.learning_rate * schedule.lr_scale
                callback(Report(schedule.step, metrics, fit.crosscoder))
    coder = fit.result()
    if first:
        fit.save()
    return coder


@plain_torch()
def train_many(
    activations: Sequence[Activations],
    config: Config | Sequence[Config] | None = None,
    *,
    start: Sequence[Crosscoder | None] | None = None,
    progress: bool = False,
) -> list[Crosscoder]:
    """Fit one crosscoder to each of `activations`, with the results that `train` would give.

    Their shapes and settings may differ. On a GPU, where one small fit leaves most of the chip
    idle, they run side by side. On a CPU, small fits in a row that are alike and have a set number
    of `steps` train as one batched problem.
    """
    configs = _one_each("config", config or Config(), len(activations))
    jobs = [*zip(activations, configs, _one_each("start", start, len(activations)), strict=True)]
    coders = []
    with tqdm(desc="Training", unit="fit", total=len(jobs), disable=not progress) as bar:
        for fits in _groups(Fit(*job) for job in jobs):
            if len(fits) > 1 and fits[0].device.type == "cpu":
                finish_together(fits)
            while running := [fit for fit in fits if not fit.done]:
                for fit in running:
                    fit.advance()
                for fit in running:
                    fit.check()
            coders += [fit.result() for fit in fits]
            bar.update(len(fits))
    return coders


def _groups(fits: Iterator[Fit]) -> Iterator[list[Fit]]:
    """The fits in order, in groups that can train at once."""

    def kinship(fit: Fit) -> object:
        if fit.device.type == "cuda":
            return "cuda"
        shape, steered = fit.state.encoder.shape, fit.recipe.kind in STEERED
        if fit.device.type != "cpu" or fit.schedule.open or steered or shape.numel() > SMALL:
            return object()
        return shape, fit.recipe, fit.batch_size, fit.schedule.end, fit.step.dtype

    for _, alike in groupby(fits, kinship):
        while group := list(islice(alike, AT_ONCE)):
            yield group


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise ConfigError(f"`{name}` has {len(values)} entries for {count} sets of activations.")
    return values


def _join_processes(device: torch.device) -> None:
    if distributed.is_initialized():
        return
    if "RANK" not in os.environ:
        raise ConfigError(
            "`data_parallel` needs several processes: start the script with torchrun."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
