"""The built-in analyses. Each is made by the `analysis` function of the package of its name."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from cl_interp.analyses.analysis import Analysis
from cl_interp.errors import InputError, suggest

BUILT_IN = ("collapse", "probes", "ftle", "ntk")
IMAGES = "images"
"""The analysis that follows whenever any other runs."""


def resolve(wanted: Sequence[Any]) -> list[Analysis]:
    """The analyses that a study's `analyses` stand for, in order."""
    found: dict[str, Analysis] = {}
    for item in wanted:
        if not isinstance(item, Analysis) and item not in BUILT_IN:
            raise InputError(f"Unknown analysis {item!r}. {suggest(str(item), BUILT_IN)}")
        analysis = item if isinstance(item, Analysis) else _package(item).ANALYSIS
        if found.setdefault(analysis.name, analysis) is not analysis:
            raise InputError(f"Two analyses are named {analysis.name!r}.")
        if not analysis.name.isidentifier() or analysis.name in ("features", IMAGES):
            raise InputError(f"{analysis.name!r} cannot name an analysis. Use another plain word.")
    return list(found.values())


def built_in(name: str, settings: Mapping[str, Any] | None = None) -> Analysis:
    """A built-in analysis, with its default settings or these."""
    return _package(name).analysis(**settings) if settings else _package(name).ANALYSIS


def _package(name: str) -> Any:
    return import_module(f"cl_interp.analyses.{name}")
