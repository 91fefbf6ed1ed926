"""Where work runs: the device, and this process's share under `torchrun`."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from cl_interp.errors import InputError

_PATIENCE = timedelta(days=7)
"""Little passes between processes, and one's share of the work can take hours."""


def default_device() -> torch.device:
    """This process's GPU if there is one, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def chosen_device(name: str | None) -> torch.device:
    """The device of this name, or the default. Under `torchrun`, "cuda" is this process's GPU."""
    if name is None or (name == "cuda" and torch.cuda.is_available()):
        return default_device()
    try:
        device = torch.zeros(1, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(
            f'The `device` {name!r} cannot be used ({error!s:.120}). Give "cpu" or "cuda".'
        ) from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f'The `device` {name!r} is not supported. Give "cpu", "cuda" or "cuda:1".')
    return device


class Team:
    """The processes that work on one folder. A team of one needs no coordination."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group

    @classmethod
    def launched(cls) -> "Team":
        """All processes that `torchrun` started."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_PATIENCE)
            atexit.register(dist.destroy_process_group)
        # A group of our own: that of a training script times out in minutes.
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        return cls(dist.get_rank(), dist.get_world_size(), group)

    @property
    def leads(self) -> bool:
        """Whether this process writes what is written once."""
        return self.rank == 0

    def share[T](self, jobs: Sequence[T]) -> Sequence[T]:
        """The jobs that fall to this process."""
        return jobs[self.rank :: self.size]

    def gather(self, results: Sequence[Any]) -> list[Any]:
        """The results of all jobs, in order, from each process's results of its share."""
        if self.size == 1:
            return list(results)
        shares: list[Any] = [None] * self.size
        dist.all_gather_object(shares, results, self._group)
        return [shares[job % self.size][job // self.size] for job in range(sum(map(len, shares)))]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """A block that the other processes run only after the leader, so that they find what it
        has stored."""
        if not self.leads:
            self.wait()
        yield
        if self.leads:
            self.wait()
        self.wait()

    def wait(self) -> None:
        """Return when every process has come this far."""
        if self.size > 1:
            dist.barrier(self._group)
