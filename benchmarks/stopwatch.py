"""Seconds and peak memory of a piece of work."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil


class Timed(NamedTuple):
    """What the work returned, and what it took."""

    result: Any
    seconds: float
    gigabytes: float
    """The most memory that the whole process held."""


def timed(work: Callable[..., Any], *args: Any, child: bool = False) -> Timed:
    """Call `work`. With `child`, the memory is that of the process that it starts."""
    done, process = threading.Event(), psutil.Process()
    sizes = [0 if child else process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            with suppress(psutil.Error):
                watched = process.children() if child else [process]
                sizes.extend(each.memory_info().rss for each in watched)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        return Timed(work(*args), time.perf_counter() - start, max(sizes) / 1e9)
    finally:
        done.set()
