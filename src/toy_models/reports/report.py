"""What a command makes, and how it reaches the output folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_interp.report.page import Section, page
from cl_interp.report.publishing import PAGE_FILES, publish_page
from cl_interp.store.folder import Folder

FORMAT = 1


@dataclass(frozen=True)
class ToyReport:
    """A page, and the numbers behind it. The first section's finding is the headline."""

    title: str
    sections: Sequence[Section]
    summary: Mapping[str, Any]


def run_experiment(
    experiment: Callable[[int, Path], ToyReport], name: str, out: Path, seed: int
) -> None:
    """Run an experiment, given a seed and a folder for its own files, and write its report."""
    folder = Folder(out)
    with folder.locked():
        folder.require_free(PAGE_FILES)
        report = experiment(seed, folder.path)
        summary = {"format": FORMAT, "experiment": name, "seed": seed, **report.summary}
        publish_page(folder, page(report.title, report.sections), summary)
    print(f"{report.sections[0].finding}\n\nReport: {folder.path / 'report.html'}")
