"""The one exception that a user's mistake raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in what the user brought. Its message gives the cause and the remedy."""


def suggest(name: str, known: Iterable[str], count: int = 3) -> str:
    """A sentence that offers the known names nearest to `name`."""
    nearest = get_close_matches(name, list(known), n=count, cutoff=0)
    return f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
