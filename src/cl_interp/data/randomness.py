"""Running the user's code repeatably, without disturbing the user's random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restore the generators of Python, NumPy and torch on leaving the block."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_all(seed: int) -> None:
    """Seed the generators that `random_state_kept` restores."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
