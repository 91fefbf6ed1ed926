"""What an analysis is: a function from a context to findings, and one that draws them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from cl_interp.store.context import Context
from cl_interp.store.findings import Findings


@dataclass(frozen=True)
class Analysis:
    """Put one in `Study.analyses`, or name it in a study file as `"file.py:name"`."""

    name: str
    compute: Callable[[Context], Findings]
    """Runs once for a given store. Its findings are kept until the store changes, or its code, or
    a value that it closes over."""
    draw: Callable[[Findings], Any]
    """Returns a `cl_interp.report.page.Section`."""
    settings: Any = None
    """Any further values that its findings depend on."""
    reads: tuple[str, ...] = ()
    """The entries of `context.findings` that it uses, if they are there."""


@dataclass(frozen=True)
class BuiltIn(Analysis):
    """One of ours. Its `settings` are the keywords of its package's `analysis` function, so a
    store's manifest can hold them."""


def section_of(package: str) -> Callable[[Findings], Any]:
    """A package's `section.draw`, which is imported on first use: mathematics needs no charts."""
    return partial(_draw, package)


def _draw(package: str, findings: Findings) -> Any:
    return import_module(f"{package}.section").draw(findings)
