"""The one exception that a user's mistake raises, and the commonest checks."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in what the user brought. Its message gives the cause and the remedy."""


def suggest(name: str, known: Iterable[str], count: int = 3) -> str:
    """A sentence that offers the known names nearest to `name`."""
    nearest = get_close_matches(name, list(known), n=count, cutoff=0)
    return f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def require_one_of(name: str, value: str, known: Collection[str]) -> None:
    """Refuse an unknown word."""
    if value not in known:
        raise InputError(f"Unknown `{name}` {value!r}. {suggest(str(value), known)}")


def require_positive(**settings: int | float | None) -> None:
    """Refuse a setting that is zero, negative or NaN."""
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise InputError(f"`{name}` is {value}; it must be above zero.")
