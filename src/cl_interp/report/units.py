"""Scores as the report writes them: accuracy in percent and points, any other in its own unit."""

from cl_interp.data.examples import TOKEN
from cl_interp.result_files.description import Units

POINTS = Units()
"""Those of accuracy."""


def factor(units: Units) -> int:
    """What scores are multiplied by to be shown."""
    return 100 if units.unit == POINTS.unit else 1


def amount(change: float, units: Units = POINTS) -> str:
    """A change in score, without its unit: "12" for 0.12 of accuracy."""
    if units.unit != POINTS.unit:
        text = f"{change:z#.3g}".rstrip(".") if change else "0"
    elif abs(change) >= 0.015 or not change:
        text = f"{100 * change:z.0f}"
    else:
        text = f"{100 * change:z.1f}"
    return text.replace("-", "−")


def level(score: float, units: Units = POINTS) -> str:
    """A score: "84%", or "−0.42 nats"."""
    return f"{score:.0%}" if units.unit == POINTS.unit else f"{amount(score, units)} {units.unit}"


def within(units: Units) -> str:
    """The words that set a task's own classes apart from all. Tokens have no classes."""
    return "" if units.example == TOKEN else " among the task's own classes"


def level_unit(units: Units) -> str:
    """The unit on an axis of scores."""
    return "%" if units.unit == POINTS.unit else units.unit
