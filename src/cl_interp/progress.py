"""Progress bars, in one style."""

import os
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(items: Iterable[Any] | None, what: str, unit: str, total: int | None = None) -> Any:
    """A bar on standard error that appears once the work has taken a second."""
    hidden = {"disable": True} if os.environ.get("RANK", "0") != "0" else {}
    return tqdm(items, desc=what, unit=f" {unit}", total=total, delay=1, mininterval=0.5, **hidden)
