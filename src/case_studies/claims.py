"""Claims, their controls, and the one rule that decides them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from cl_interp.features.intervals import half_width

LEAST_SEEDS, WANTED_SEEDS = 3, 5
HOLDS, FAILS, INCONCLUSIVE, NOT_TESTED = "holds", "does not hold", "inconclusive", "not tested"
RULE = (
    "Each claim is a measure, taken once for each seed, and a bound. It holds if the measure's 95% "
    "interval over seeds (Student's t) lies wholly on the claimed side of the bound, and does not "
    "hold if the interval lies wholly on the other side or on the bound. Anything else, or fewer "
    "than three seeds, is inconclusive. A claim is not tested unless, by the same rule, it holds "
    "on its positive control, where the effect was planted, and not on its negative one. The "
    "intervals are not corrected for the number of claims."
)
OURS = "our question"
SECOND_HAND = "known to us only second-hand"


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
class Control:
    """A claim's own measure, on runs for which the answer is known."""

    name: str
    """What was planted."""
    values: pd.Series
    """The measure, for each seed."""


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
    positive: Control | None = None
    """Where the statement is true by construction."""
    negative: Control | None = None
    """Where it is false by construction."""
    unfair: str = ""
    """Why this study cannot test it, if that is so."""

    @property
    def verdict(self) -> str:
        """By `RULE`."""
        if self.untested:
            return NOT_TESTED
        return self._judged(self.values)

    @property
    def untested(self) -> str:
        """Why it gets no verdict, or nothing if it does get one."""
        if self.unfair or not (self.positive and self.negative):
            return self.unfair or "Its measure has no controls."
        if Interval.of(self.values).seeds < LEAST_SEEDS:
            return ""
        if self._judged(self.positive.values) != HOLDS:
            return "Its measure did not find the planted effect."
        if Interval.of(self.negative.values).seeds < LEAST_SEEDS:
            return "Its measure is undefined on the negative control."
        if self._judged(self.negative.values) == HOLDS:
            return "Its measure found the effect where there is none."
        return ""

    @property
    def bound(self) -> str:
        """What the measure must be."""
        sides = ((">", self.above), ("<", self.below))
        return " and ".join(
            f"{sign} {x:g}".replace("-", "−") for sign, x in sides if math.isfinite(x)
        )

    def _judged(self, values: pd.Series) -> str:
        ours = Interval.of(values)
        if ours.seeds >= LEAST_SEEDS and self.above < ours.low and ours.high < self.below:
            return HOLDS
        if ours.seeds >= LEAST_SEEDS and (ours.high <= self.above or self.below <= ours.low):
            return FAILS
        return INCONCLUSIVE


@dataclass(frozen=True)
class Measure:
    """A quantity that follows from some named experiments, and so can be taken of controls too."""

    description: str
    of: Callable[..., pd.Series]
    """From the experiments' names to a value for each seed."""
    positive: Sequence[str]
    negative: Sequence[str]
    """The control experiments that stand in for them."""

    def claim(
        self,
        statement: str,
        *experiments: str,
        above: float | int = -math.inf,
        below: float | int = math.inf,
        paper: str = "",
        unfair: str = "",
    ) -> Claim:
        """The claim that this measure of these experiments lies within the bounds."""
        positive, negative = (
            Control(" / ".join(x.removeprefix(CONTROL) for x in names), self.of(*names))
            for names in (self.positive, self.negative)
        )
        measure, values = self.description.format(*experiments), self.of(*experiments)
        return Claim(statement, measure, values, above, below, paper, positive, negative, unfair)


CONTROL = "control: "
"""The start of the name of an experiment whose answer is known."""


def controls(*names: str) -> list[str]:
    """The full names of some control experiments."""
    return [CONTROL + name for name in names]


def withdrawn(statement: str, reason: str, paper: str = "") -> Claim:
    """A claim that this study has no fair test of."""
    return Claim(statement, "", pd.Series(dtype=float), paper=paper, unfair=reason)


def claims_table(claims: Sequence[Claim]) -> pd.DataFrame:
    """A row for each claim, to be read."""

    def shown(control: Control | None) -> str:
        return f"{control.name}: {Interval.of(control.values)}" if control else "–"

    return pd.DataFrame(
        {
            "claim": claim.statement,
            "verdict": claim.verdict,
            "paper": claim.paper or "–",
            "test": " ".join(filter(None, (_test(claim), claim.untested))),
            "ours": str(ours) if (ours := Interval.of(claim.values)).seeds else "–",
            "seeds": ours.seeds,
            "positive control": shown(claim.positive),
            "negative control": shown(claim.negative),
        }
        for claim in claims
    )


def _test(claim: Claim) -> str:
    return f"{claim.measure} {claim.bound}." if claim.measure else ""
