"""The built-in analyses. Each is the `ANALYSIS` of the module or package of its name."""

from collections.abc import Sequence
from importlib import import_module

from cl_interp.analyses.analysis import Analysis
from cl_interp.errors import InputError, suggest

BUILT_IN = ("collapse", "probes", "ftle", "ntk")


def resolve(wanted: Sequence[str | Analysis]) -> list[Analysis]:
    """The analyses to run, in order. The table of test images follows any that are asked for."""
    found: dict[str, Analysis] = {}
    for item in wanted:
        if not isinstance(item, Analysis) and item not in BUILT_IN:
            raise InputError(f"Unknown analysis {item!r}. {suggest(str(item), BUILT_IN)}")
        analysis = item if isinstance(item, Analysis) else _built_in(item)
        if found.setdefault(analysis.name, analysis) is not analysis:
            raise InputError(f"Two analyses are named {analysis.name!r}.")
        if not analysis.name.isidentifier() or analysis.name in ("features", "images"):
            raise InputError(f"{analysis.name!r} cannot name an analysis. Use another plain word.")
    return [*found.values(), *([_built_in("images")] if found else [])]


def _built_in(name: str) -> Analysis:
    return import_module(f"cl_interp.analyses.{name}").ANALYSIS
