"""One dictionary in training: its data, weights and schedule, advanced from check to check."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, distributed

from crosscoders import files
from crosscoders.activations import BLOCK_ELEMENTS, check_shape, is_finite
from crosscoders.batches import StreamedRows, open_rows
from crosscoders.config import BATCH_TOP_K, Config, recipe_for, sizes
from crosscoders.errors import ConfigError, DivergedError, FormatError
from crosscoders.initial import initial_state
from crosscoders.model import Crosscoder
from crosscoders.scaling import Scaling, fit_scaling, long_share, row_weights
from crosscoders.schedule import RateSchedule
from crosscoders.state import State
from crosscoders.steps import make_step
from crosscoders.steps.graph import Graphed
from crosscoders.steps.update import Step

DIVERGED = 1.5
"""A fit has diverged if it ends with this many times the error of predicting the mean."""
TIE_EVERY = 5


class Fit:
    """On a GPU each fit has a stream of its own, so that several can run at once."""

    schedule: RateSchedule

    def __init__(
        self,
        activations: Any,
        config: Config,
        start: Crosscoder | None = None,
        resume: Path | None = None,
        data_parallel: bool = False,
    ) -> None:
        held_out = (0 if config.steps else 0.1) if config.held_out is None else config.held_out
        self.device = device = training_device(config, data_parallel)
        self.rows = open_rows(activations, float(held_out), int(config.seed), config.buffer_bytes)
        self.resume, self.data_parallel = resume, data_parallel
        if start is not None:
            check_shape(self.rows.x, start.offset.shape)
            config = _sized_like(start, config)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(device))
        with self._on_stream():
            self._begin(config, start)
            if resume:
                self.identity = _identity(config, self.rows.x, start)
                self._restore(resume)
            if data_parallel:
                for tensor in vars(self.state).values():
                    distributed.broadcast(tensor, 0)
                # Only the first process saves, and the others may not see its disk.
                schedules = [self.schedule]
                distributed.broadcast_object_list(schedules, 0)
                self.schedule = schedules[0]
            self.batches = self.rows.batches(self.batch_size, self.schedule.step, device)
            self.step = make_step(self.state, self.recipe, config.precision, data_parallel)
            self._take = _on_raw_rows(self.step, self.scaling.apply)
            if self.stream is not None and not data_parallel:
                self._take = Graphed(self._take, device)

    def _begin(self, config: Config, start: Crosscoder | None) -> None:
        """Take the sizes, the units, the first weights and the schedule from the data."""
        latents, k, self.batch_size = sizes(config, len(self.rows.training), self.rows.x.shape[2])
        if self.data_parallel and self.batch_size < distributed.get_world_size():
            raise ConfigError("`batch_size` must be at least the number of processes.")
        sample = self.rows.sample().to(self.device)
        self.scaling = fit_scaling(sample)
        self.sample = sample = self.scaling.apply(sample)
        held = self.scaling.apply(self.rows.held_out().to(self.device))
        self.check_rows = held if len(held) > 1 else sample
        if start is None:
            random = self.rows.random
            self.state, init = initial_state(sample, latents, k, config.kind, config.init, random)
        else:
            self.state, init = State.from_crosscoder(start.to(self.device), self.scaling), "start"
        long = long_share(sample)
        rows = math.inf if isinstance(self.rows, StreamedRows) else len(self.rows.training)
        scarcity = sample.shape[1] * latents / (rows * k)
        self.recipe = recipe_for(config, latents, k, self.batch_size, init, long, scarcity)
        if config.kind == "jumprelu":
            cut = max(self._threshold(sample[:512]), 1e-3)
            self.state.threshold.masked_fill_(self.state.threshold == 0, cut)
            self.state.steered_l1.copy_(self.state.threshold.median())
        self.schedule = RateSchedule(
            end=int(config.steps or config.max_steps),
            open=config.steps is None,
            earliest=min(max(200, latents // 2), 500),
        )

    @property
    def done(self) -> bool:
        """Whether the last step has been taken."""
        return self.schedule.step >= self.schedule.end

    def advance(self, steps: int | None = None) -> None:
        """Take so many steps (default: up to the next check), without waiting for the device."""
        with self._on_stream():
            batches = islice(self.batches, steps or self.schedule.steps_to_check)
            _take_steps(self.step, self._take, batches, self.schedule)

    def check(self, wanted: bool = False) -> dict[str, float]:
        """The metrics, if they are `wanted` or the schedule needs them."""
        if not (wanted or self.schedule.open):
            return {}
        metrics = self._measure(self.check_rows)
        if self.schedule.open:
            self.schedule.observe(metrics["fvu"])
        return metrics

    def crosscoder(self) -> Crosscoder:
        """The dictionary as it is now, on the device that the activations came on."""
        with self._on_stream():
            self._check_weights()
            coder = self.state.to_crosscoder(self.scaling, self.recipe)
            if coder.kind in BATCH_TOP_K:
                coder = replace(coder, threshold=self._threshold(self.sample))
            return coder.to(self.rows.x.device)

    def result(self) -> Crosscoder:
        """The finished dictionary."""
        self._measure(self.sample[: max(self.batch_size, 256)], limit=DIVERGED)
        return self.crosscoder()

    def save(self) -> None:
        """Write all that is needed to go on from here, if there is a folder for it."""
        if self.resume:
            with self._on_stream():
                self._check_weights()
                settings = {"identity": self.identity, "schedule": asdict(self.schedule)}
                files.write(self.resume / files.TRAINING_STATE, vars(self.state), settings)

    def _restore(self, folder: Path) -> None:
        if not (path := folder / files.TRAINING_STATE).exists():
            return
        tensors, settings = files.read(path)
        if settings.get("identity") != self.identity:
            raise FormatError(
                f"{path} is from a fit with other activations, settings or start. "
                "Pass the same ones, or use another folder."
            )
        for name, tensor in vars(self.state).items():
            tensor.copy_(tensors[name])
        self.schedule = RateSchedule(**settings["schedule"])

    def _measure(self, x: Tensor, limit: float = math.inf) -> dict[str, float]:
        """The error, with long rows weighted down as in the loss, and the latents' activity."""
        with self._on_stream():
            error, fired = torch.zeros_like(x[0]), torch.zeros_like(self.state.bias)
            weight = row_weights(x)
            for rows, w in zip(
                x.split(self.batch_size), weight.split(self.batch_size), strict=True
            ):
                gradients = self.step.gradients(rows, 0.0)
                error += gradients.residual.float().square_().div_(w).sum(0)
                fired += gradients.fired
            variance = weight.T @ (x - weight.T @ x / weight.sum()).square_()
            fvu = error.sum() / variance.sum().clamp_min(1e-3 * len(x))
            values = torch.stack([fvu, fired.sum() / len(x), (fired == 0).float().mean()])
            if self.data_parallel:
                distributed.broadcast(values, 0)
            metrics = dict(zip(("fvu", "l0", "dead"), values.tolist(), strict=True))
        if not metrics["fvu"] < limit:
            raise self._diverged(f"the unexplained variance is {metrics['fvu']:.3g}")
        return metrics

    def _threshold(self, sample: Tensor) -> float:
        """The cut above which these rows have `k` latents each, on average."""
        wanted, best = self.recipe.k * len(sample), sample.new_zeros(1)
        for x in sample.split(max(1, BLOCK_ELEMENTS // len(self.state.bias))):
            pre = torch.addmm(self.state.bias, x, self.state.encoder.T)
            best = torch.cat([best, pre[pre > best.min()]])
            best = best.topk(min(wanted + 1, len(best)), sorted=False).values
        return float(best.min())

    def _check_weights(self) -> None:
        if not all(map(is_finite, vars(self.state).values())):
            raise self._diverged("the weights are no longer finite")

    def _diverged(self, sign: str) -> DivergedError:
        return DivergedError(
            f"Training diverged: at step {self.schedule.step}, {sign}. "
            f"Lower `learning_rate` (now {self.recipe.learning_rate:.3g})."
        )

    def _on_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)


def finish_together(fits: Sequence[Fit]) -> None:
    """Train fits on a CPU as one problem, to the weights that each would reach alone. They must
    be alike in shape, recipe and number of steps."""
    first, precision = fits[0], str(fits[0].step.dtype).removeprefix("torch.")
    step = make_step(State.joined([fit.state for fit in fits]), first.recipe, precision, False)
    centres = torch.stack([fit.scaling.centre for fit in fits])[:, None]
    scales = torch.stack([fit.scaling.scale for fit in fits])[:, None]
    batches = (
        Scaling(centres, scales)
        .apply(torch.stack([next(fit.batches) for fit in fits]))
        .flatten(0, 1)
        for _ in range(first.schedule.step, first.schedule.end)
    )
    _take_steps(step, step, batches, first.schedule)
    for fit, state in zip(fits, step.state.split(), strict=True):
        fit.state, fit.schedule = state, first.schedule
        fit.step = make_step(state, first.recipe, precision, False)


def _take_steps(
    step: Step, take: Callable[..., None], batches: Iterator[Tensor], schedule: RateSchedule
) -> None:
    """`take` runs `step` on a batch, perhaps as a CUDA graph."""
    for batch in batches:
        take(batch, lr_scale := schedule.lr_scale)
        schedule.step += 1
        if step.recipe.tying and schedule.step % TIE_EVERY == 0:
            step.tie(TIE_EVERY * step.recipe.tying * step.recipe.learning_rate * lr_scale)


def training_device(config: Config, data_parallel: bool = False) -> torch.device:
    """The device that `config` names; by default the GPU, if any, of this process."""
    try:
        device = torch.device(config.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device == torch.device("cuda") and data_parallel:
            device = torch.device(
                "cuda", int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
            )
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"The device {config.device!r} cannot be used: {error}") from error


def _on_raw_rows(
    step: Callable[..., None], scale: Callable[[Tensor], Tensor]
) -> Callable[..., None]:
    return lambda batch, lr_scale: step(scale(batch), lr_scale)


def _sized_like(start: Crosscoder, config: Config) -> Config:
    if config.latents not in (None, len(start.bias)):
        raise ConfigError(
            f"`latents` is {config.latents}, but `start` has {len(start.bias)}: leave it unset."
        )
    return replace(config, latents=len(start.bias), k=config.k or start.k)


def _identity(config: Config, x: Tensor, start: Crosscoder | None) -> str:
    """A hash of all that decides a fit's result, apart from the hardware."""
    digest = xxhash.xxh3_128(repr((replace(config, device=None), x.shape)).encode())
    for tensor in (x, *(start.parts()[0].values() if start else ())):
        for block in tensor.split(1024):
            digest.update(block.cpu().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
