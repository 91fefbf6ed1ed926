"""What a command makes, and how it reaches the output folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_interp.report.page import Section, page, strict_json
from cl_interp.store.folder import Folder

FORMAT = 1


@dataclass(frozen=True)
class Report:
    """A page, and the numbers behind it. The first section's finding is the headline."""

    title: str
    sections: Sequence[Section]
    summary: Mapping[str, Any]


def publish(experiment: Callable[[int, Path], Report], name: str, out: Path, seed: int) -> None:
    """Run an experiment, given a seed and a folder for its own files, and write its report."""
    folder = Folder(out)
    with folder.locked():
        folder.require_free(["report.html", "summary.json"])
        report = experiment(seed, folder.path)
        summary = {"format": FORMAT, "experiment": name, "seed": seed, **report.summary}
        html = page(report.title, report.sections)
        folder.publish({"report.html": html, "summary.json": strict_json(summary)})
    print(f"{report.sections[0].finding}\n\nReport: {folder.path / 'report.html'}")
