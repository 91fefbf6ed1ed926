"""Training settings, and the defaults that follow from the data."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from crosscoders.errors import ConfigError

KINDS = ("topk", "batchtopk", "relu")
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class Config:
    """How to train a crosscoder. A setting left at `None` follows from the data."""

    latents: int | None = None
    """Size of the dictionary. Default: 8 per unit of width, but at most one per 16 rows."""

    k: int | None = None
    """Latents active on a row: at most (topk), or on average (batchtopk, and relu without `l1`)."""

    kind: str = "topk"
    """"topk", "batchtopk" or "relu"."""

    steps: int | None = None
    """The exact number of steps. Default: until the held-out error stops falling."""

    max_steps: int = 20_000
    """The most steps to take when `steps` is not given."""

    batch_size: int | None = None
    """Rows a step, over all processes."""

    learning_rate: float | None = None
    """The peak length of one step of a latent's unit-length direction."""

    l1: float | None = None
    """Weight of the L1 penalty, where the median row has length 1. For relu, the default is
    steered so that `k` latents are active on average."""

    revive: bool = True
    """Whether to restart dead latents on badly explained rows."""

    held_out: float = 0.1
    """Share of the rows (4,096 at most) kept out of training to measure the error on."""

    seed: int = 0
    """Sets the first weights, the held-out rows and the order of the batches."""

    device: str | None = None
    """Where to train. Default: the GPU if there is one."""

    precision: str | None = None
    """"bfloat16" or "float32", for the products; weights are float32. Default: the faster."""

    buffer_bytes: int = 2**30
    """Memory for shuffling an iterable of batches. An iterable that fits is read only once."""

    def __post_init__(self) -> None:
        check_kind(self.kind)
        if self.precision not in (None, *PRECISIONS):
            raise ConfigError(f"Unknown precision {self.precision!r}: choose from {PRECISIONS}.")
        for name in ("latents", "k", "steps", "max_steps", "batch_size", "buffer_bytes"):
            self._check(name, Integral, 1, math.inf, "a whole number, 1 or more")
        self._check("seed", Integral, 0, 2**63, "a whole number, 0 or more")
        self._check("learning_rate", Real, math.ulp(0), math.inf, "a positive number")
        self._check("l1", Real, 0, math.inf, "a number, 0 or more")
        self._check("held_out", Real, 0, 1, "a share, from 0 to under 1")
        if self.latents and self.k:
            check_k(self.k, self.latents)

    def _check(self, name: str, number: type, low: Any, high: Any, wanted: str) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, number) and low <= value < high):
            raise ConfigError(f"`{name}` must be {wanted}, not {value!r}.")


def check_kind(kind: Any) -> None:
    """Refuse a kind of dictionary that does not exist."""
    if kind not in KINDS:
        raise ConfigError(f"Unknown kind {kind!r}: choose from {KINDS}.")


def check_k(k: Any, latents: Any) -> None:
    """Refuse a `k` that so many latents cannot meet."""
    if not (isinstance(k, Integral) and 1 <= int(k) <= latents):
        raise ConfigError(
            f"`k` must be from 1 to the number of latents ({latents}), not {k!r}: "
            "change `k` or add latents."
        )


def with_defaults(config: Config, rows: int, width: int) -> Config:
    """`config` with its sizes filled in, for so many training rows of this width."""
    latents = config.latents or max(min(8 * width, rows // 16), 4, 2 * (config.k or 0))
    k = config.k or max(1, min(32, width // 2, round(math.sqrt(latents) / 2)))
    batch_size = config.batch_size or min(rows, 256 if latents <= 1024 else 1024)
    return replace(config, latents=latents, k=k, batch_size=batch_size)
