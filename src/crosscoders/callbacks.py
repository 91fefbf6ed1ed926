"""Callbacks that pass training metrics on to an experiment tracker."""

from collections.abc import Callable
from typing import Any

from crosscoders.training import Report


def log_to_wandb(run: Any) -> Callable[[Report], None]:
    """A callback that logs to `run`, as returned by `wandb.init`."""

    def log(report: Report) -> None:
        run.log(report.metrics, step=report.step)

    return log


def log_to_tensorboard(writer: Any) -> Callable[[Report], None]:
    """A callback that logs to `writer`, a `torch.utils.tensorboard.SummaryWriter`."""

    def log(report: Report) -> None:
        for name, value in report.metrics.items():
            writer.add_scalar(name, value, report.step)

    return log
