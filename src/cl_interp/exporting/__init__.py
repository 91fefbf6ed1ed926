"""A run's or a comparison's figures and tables, as files for a paper."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from cl_interp.comparison import load_comparison
from cl_interp.errors import InputError
from cl_interp.exporting.drawing import CannotDrawError, draw_figure, draw_gallery, saved
from cl_interp.exporting.pictures import concept_galleries
from cl_interp.exporting.tables import as_csv, as_latex
from cl_interp.report.page import Block, Figure, Gallery, Section, Table, leaves
from cl_interp.report.units import factor
from cl_interp.result import Result
from cl_interp.result_files.description import Units
from cl_interp.result_files.tables import PAIR_COLUMNS
from cl_interp.store.folder import Folder

COLUMN_WIDTH = 3.25
"""Inches: one column of a two-column paper."""


def export(
    folder: str | Path, out: str | Path | None = None, width: float = COLUMN_WIDTH
) -> list[Path]:
    """Write each figure of a run or a comparison as SVG and PDF, `width` inches wide, and each
    table as CSV and LaTeX. They go into `out`, by default `export` in the folder, and are returned.

    `captions.txt` has each one's caption, and names any figure of yours that could not be drawn.
    """
    if not 1.5 <= width <= 20:
        raise InputError(f"`width` is {width}. Give it in inches, from 1.5 to 20.")
    folder = Path(folder).expanduser()
    target = Folder(folder / "export" if out is None else out)
    if any((target.path / name).exists() for name in ("summary.json", "store")):
        raise InputError(f"{target.path} holds a run or a comparison. Export into another folder.")
    files: dict[str, bytes | str] = {}
    captions = []
    for name, block in _numbered(list(_blocks(folder))):
        caption = block.caption
        if isinstance(block, Table):
            files |= {f"{name}.csv": as_csv(block.table), f"{name}.tex": as_latex(block)}
        else:
            try:
                drawn = (
                    draw_gallery(block, width)
                    if isinstance(block, Gallery)
                    else draw_figure(block.figure, width)
                )
                files |= {f"{name}.{kind}": saved(drawn, kind) for kind in ("svg", "pdf")}
            except CannotDrawError as error:
                caption = f"Not drawn: {error} Save it from the report."
        captions.append(f"{name}: {' '.join(caption.split())}\n")
    with target.locked():
        target.publish(files | {"captions.txt": "".join(captions)})
    return [target.path / name for name in (*files, "captions.txt")]


def _blocks(folder: Path) -> Iterator[tuple[str, Block | str]]:
    """Each block, with a name for it if it has none of its own."""
    sections: list[Section] = []
    if comparison := load_comparison(folder):
        sections = [comparison.section]
    else:
        result = Result.load(folder)
        yield from (("", table) for table in _summary_tables(result))
        if result.description is not None:
            sections = result.sections
            yield from concept_galleries(result)
    for section in sections:
        for leaf in leaves(section):
            subject = leaf.figure.layout.yaxis.title.text if isinstance(leaf, Figure) else None
            yield f"{section.title} {subject or ''}", leaf


def _numbered(
    blocks: list[tuple[str, Block | str]],
) -> Iterator[tuple[str, Figure | Table | Gallery]]:
    """File names that differ, even where a file system ignores case."""
    used: Counter[tuple[str, bool]] = Counter()
    for default, block in blocks:
        if isinstance(block, Figure | Table | Gallery):
            words = re.findall(r"[a-z0-9]+", (getattr(block, "name", "") or default).lower())
            key = name, _ = "-".join(words)[:80] or "untitled", isinstance(block, Table)
            used[key] += 1
            yield name if used[key] == 1 else f"{name}_{used[key]}", block


def _summary_tables(result: Result) -> Iterator[Table]:
    summary = result.summary
    units, matrix = (
        Units(**summary.get("metric", {})),
        100 * pd.DataFrame(summary["accuracy"], dtype=float),
    )
    matrix = matrix.add_prefix("task ")
    yield Table(
        matrix.reset_index(names="after task"),
        "Test accuracy (%) on each task after each task.",
        dict.fromkeys(matrix, ".1f"),
        name="accuracy-matrix",
    )
    if accounts := [x | x["causes"] for x in summary["accounts"]]:
        table, amounts = pd.DataFrame(accounts), ["lost", *summary["accounts"][0]["causes"]]
        table[amounts] = factor(units) * table[amounts].astype(float)
        yield Table(
            table[[*PAIR_COLUMNS, *amounts]],
            f"The {units.name} that each task lost ({units.unit}), by cause.",
            dict.fromkeys(amounts, "z.1f" if factor(units) > 1 else "z.3f"),
            name="accounts",
        )
    if result.description is not None and len(lost := result.catalogue.lost_tokens):
        yield Table(lost, "The tokens whose rise in loss (nats) adds up to most.", name="tokens")
    if result.description is not None and len(result.catalogue.classes):
        yield _classes(result)


def _classes(result: Result) -> Table:
    classes, names = result.catalogue.classes, result.run.manifest.names
    columns = {
        "task": classes.task,
        "class": classes.label.map(names),
        f"test {result.run.units.example}s": classes.images,
        "when learned (%)": 100 * classes.before,
        "later (%)": 100 * classes.after,
        "mostly taken for": classes.taken_for.map(names),
    }
    formats = dict.fromkeys(("when learned (%)", "later (%)"), ".1f")
    return Table(pd.DataFrame(columns), "Each class's test accuracy.", formats, name="classes")
