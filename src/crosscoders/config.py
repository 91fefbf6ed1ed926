"""Training settings, and the defaults that follow from the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

from crosscoders.errors import ConfigError

KINDS = ("topk", "batchtopk", "relu", "jumprelu", "matryoshka")
STEERED = ("relu", "jumprelu")
"""The kinds that a penalty makes sparse. By default it is steered toward `k` active latents."""
BATCH_TOP_K = ("batchtopk", "matryoshka")
"""The kinds that keep a batch's largest values in training, and have one threshold afterwards."""
INITS = ("rows", "axes")
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class Config:
    """How to train a crosscoder. A setting left at `None` follows from the data."""

    latents: int | None = None
    """Size of the dictionary. Default: 8 per unit of width, but at most one per 16 rows."""

    k: int | None = None
    """Latents active on a row: at most (topk), or on average (the others, unless `l1` is given to
    relu or jumprelu)."""

    kind: str = "topk"
    """"topk", "batchtopk", "relu", "jumprelu" or "matryoshka"."""

    prefixes: Sequence[int] | None = None
    """For matryoshka, the ascending sizes of the nested dictionaries, which are its first latents.
    Default: a sixteenth and a quarter of `latents`."""

    steps: int | None = None
    """The exact number of steps. Default: until the held-out error stops falling."""

    max_steps: int = 20_000
    """The most steps to take when `steps` is not given."""

    batch_size: int | None = None
    """Rows a step, over all processes."""

    learning_rate: float | int | None = None
    """The peak length of one step of a latent's unit-length direction."""

    l1: float | int | None = None
    """Weight of the penalty on latents, where the median row has length 1. For relu it is an L1
    penalty, and for jumprelu each active latent costs half its square; by default it is adapted so
    that `k` latents are active on average. For the other kinds it acts on weak activations only,
    and fades with the learning rate; 0 turns it off."""

    init: str | None = None
    """The first directions: "rows" of the data, or its leading "axes". Default: axes if `k` is
    8 or more and they explain clearly more than a short trial from rows does."""

    revive: bool = True
    """Whether to raise the bias of a latent that has (nearly) stopped firing."""

    held_out: float | int | None = None
    """Share of the rows (4,096 at most) kept out of training to measure the error on. Default: 0.1,
    or 0 if `steps` is given. With none held out, the error is measured on training rows."""

    seed: int = 0
    """Sets the first weights, the held-out rows and the order of the batches."""

    device: str | None = None
    """Where to train. Default: the GPU if there is one."""

    precision: str | None = None
    """"bfloat16" or "float32", for the products; weights are float32. Default: the faster."""

    buffer_bytes: int = 2**29
    """Memory for shuffling an iterable of batches. An iterable that fits is read only once."""

    def __post_init__(self) -> None:
        check_kind(self.kind)
        for name, choices in (("init", INITS), ("precision", PRECISIONS)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ConfigError(f"Unknown {name} {value!r}: choose from {choices}.")
        for name in ("latents", "k", "steps", "max_steps", "batch_size", "buffer_bytes"):
            self._check(name, Integral, 1, math.inf, "a whole number, 1 or more")
        self._check("seed", Integral, 0, 2**63, "a whole number, 0 or more")
        self._check("learning_rate", Real, math.ulp(0), math.inf, "a positive number")
        self._check("l1", Real, 0, math.inf, "a number, 0 or more")
        self._check("held_out", Real, 0, 1, "a share, from 0 to under 1")
        if self.latents and self.k:
            check_k(self.k, self.latents)
        if self.prefixes is not None:
            check_prefixes(self.prefixes, self.kind, self.latents or math.inf)

    def _check(self, name: str, number: type, low: Any, high: Any, wanted: str) -> None:
        value = getattr(self, name)
        unset = value is None and getattr(Config, name) is None
        if not (unset or (isinstance(value, number) and low <= value < high)):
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


def check_prefixes(prefixes: Any, kind: str, latents: float | int) -> None:
    """Refuse sizes of nested dictionaries that do not nest."""
    if kind != "matryoshka":
        raise ConfigError(f'`prefixes` is for the kind "matryoshka", not {kind!r}.')
    whole = isinstance(prefixes, Sequence) and all(isinstance(x, Integral) for x in prefixes)
    if not whole or any(a >= b for a, b in pairwise([0, *prefixes, latents + 1])):
        raise ConfigError(
            "`prefixes` must be ascending whole numbers from 1 to the number of latents, such as "
            f"[64, 256], not {prefixes!r}."
        )


@dataclass(frozen=True)
class Recipe:
    """What a training step needs to know, with nothing left to choose."""

    kind: str
    k: int
    learning_rate: float
    l1: float | None
    """`None` is the adaptive penalty of the `STEERED` kinds."""

    revive: bool
    window: float
    """Steps over which a latent's firing frequency is averaged."""

    prefixes: tuple[int, ...] = ()
    """The sizes of a matryoshka's nested dictionaries, without its own."""

    tying: float = 0.0
    """How fast the encoder is drawn toward the decoder, relative to the learning rate."""


def sizes(config: Config, rows: int, width: int) -> tuple[int, int, int]:
    """(latents, k, batch size) for so many training rows of this width."""
    latents = config.latents or max(min(8 * width, rows // 16), 4, 2 * (config.k or 0))
    k = config.k or max(1, min(32, width // 2, round(math.sqrt(latents) / 2)))
    batch_size = config.batch_size or min(rows, 256 if latents <= 512 else 1024)
    return int(latents), int(k), int(batch_size)


def recipe_for(
    config: Config, latents: int, k: int, batch_size: int, init: str, long: float, scarcity: float
) -> Recipe:
    """Fill in the rates: a longer run takes shorter steps, and waits longer for a rare latent.

    `long` is the share of the variance that the loss's row weights take away. Those long rows
    magnify the weights' jitter, so they shorten the steps too. `scarcity` is the number of a
    latent's weights over that of the training rows on which it fires. Above 1, a free encoder
    memorises those rows, so it is tied.
    """
    steps, long = (
        config.steps or 800,
        round(long, 1),
    )  # Like data get one recipe, and can be batched.
    learning_rate = config.learning_rate or 0.15 * min(1, 300 / steps) ** (1 / 3) * (1 - long / 2)
    l1 = config.l1
    if l1 is None and config.kind not in STEERED:
        l1 = 0.06 if init == "rows" else 0.01
    window = min(50 * latents / (k * batch_size), steps / 10)
    prefixes = config.prefixes
    if prefixes is not None:
        check_prefixes(prefixes, config.kind, latents)
    elif config.kind == "matryoshka":
        prefixes = latents // 16, latents // 4
    return Recipe(
        kind=config.kind,
        k=k,
        learning_rate=float(learning_rate),
        l1=None if l1 is None else float(l1),
        revive=config.revive,
        window=float(max(window, 5)),
        prefixes=tuple(int(size) for size in prefixes or () if 0 < size < latents),
        tying=min(max(0.1 * (scarcity - 1), 0.0), 1.0),
    )
