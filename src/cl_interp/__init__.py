"""Mechanistic interpretability of continual learning: which features were forgotten, and how."""

from importlib import import_module
from typing import Any

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "Analysis": "analyses.analysis",
    "Axes": "models.axes",
    "Checkpoint": "checkpoints.checkpoint",
    "Context": "store.context",
    "Findings": "store.findings",
    "HookedModel": "models.hooked",
    "InitialData": "study.study",
    "InputError": "errors",
    "Metric": "metrics",
    "Recorder": "recorder",
    "Result": "result",
    "Stream": "store.stream",
    "Study": "study.study",
    "Task": "study.study",
    "Team": "devices",
    "TrainingFeatures": "loading.classifier",
    "array_study": "study.arrays",
    "compare": "comparison",
    "diff": "pipeline.diff",
    "export": "exporting",
    "read_study": "study.file",
    "record": "pipeline",
    "run": "pipeline",
    "text_task": "study.text",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
