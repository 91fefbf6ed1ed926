"""Claims, and the one rule that decides them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from cl_interp.features.intervals import half_width

LEAST_SEEDS = 3
RULE = (
    "Each claim is a measure, taken once for each seed, and a bound. It holds if the measure's 95% "
    "interval over seeds (Student's t) lies wholly on the claimed side of the bound, and does not "
    "hold if the interval lies wholly on the other side or on the bound. Anything else, or fewer "
    "than three seeds, is inconclusive. The intervals are not corrected for the number of claims."
)


@dataclass(frozen=True)
class Interval:
    """A mean over seeds, and its 95% interval. One seed gives no interval."""

    mean: float
    low: float
    high: float
    seeds: int

    @classmethod
    def of(cls, values: pd.Series) -> "Interval":
        """From one value for each seed; undefined values are left out."""
        values = values[values.abs() < math.inf]
        mean, half = float(values.mean()), half_width(values)
        return cls(mean, mean - half, mean + half, len(values))

    def __str__(self) -> str:
        if not self.seeds:
            return "undefined"
        size = max((abs(x) for x in (self.mean, self.low, self.high) if x == x), default=0)
        digits = 1 if size >= 2 else 3
        mean, low, high = (
            f"{x:z.{digits}f}".replace("-", "−") for x in (self.mean, self.low, self.high)
        )
        # Unbroken, so that a table keeps an interval on one line.
        return (
            f"{mean}\N{NO-BREAK SPACE}[{low},\N{NO-BREAK SPACE}{high}]" if self.seeds > 1 else mean
        )


@dataclass(frozen=True)
class Claim:
    """A statement, made testable: `measure` is above one bound, or below one."""

    statement: str
    measure: str
    values: pd.Series
    """The measure, for each seed."""
    above: float | int = -math.inf
    below: float | int = math.inf
    paper: str = ""
    """The paper's figure or gist, where we could check it; `OURS` if it has no say."""

    @property
    def verdict(self) -> str:
        """By `RULE`."""
        ours = Interval.of(self.values)
        if ours.seeds >= LEAST_SEEDS and self.above < ours.low and ours.high < self.below:
            return "holds"
        if ours.seeds >= LEAST_SEEDS and (ours.high <= self.above or self.below <= ours.low):
            return "does not hold"
        return "inconclusive"

    @property
    def bound(self) -> str:
        """What the measure must be."""
        sides = ((">", self.above), ("<", self.below))
        return " and ".join(
            f"{sign} {x:g}".replace("-", "−") for sign, x in sides if math.isfinite(x)
        )


OURS = "our question"


def claims_table(claims: Sequence[Claim]) -> pd.DataFrame:
    """A row for each claim, to be read."""
    return pd.DataFrame(
        {
            "claim": claim.statement,
            "verdict": claim.verdict,
            "paper": claim.paper or "–",
            "test": f"{claim.measure} {claim.bound}",
            "ours": str(ours := Interval.of(claim.values)),
            "seeds": ours.seeds,
        }
        for claim in claims
    )
