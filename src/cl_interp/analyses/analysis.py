"""What an analysis is: a function from a context to findings, and one that draws them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cl_interp.report.page import Section
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings


@dataclass(frozen=True)
class Analysis:
    """Put one in `Study.analyses`, or name it in a study file as `"file.py:name"`."""

    name: str
    compute: Callable[[Context], Findings]
    """Runs once for a given store; its findings are kept until the store or its source changes."""
    draw: Callable[[Findings], Section]
    settings: Any = None
    """Plain values that `compute` closes over. Changing them outdates its findings."""
    reads: tuple[str, ...] = ()
    """The entries of `context.findings` that it uses, if they are there."""
