"""A finished run's content, and its files."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from cl_interp.catalogue.stage import CATALOGUE_TABLES, Catalogue
from cl_interp.errors import InputError
from cl_interp.files import strict_json
from cl_interp.result_files.description import AnalysisInfo, RunInfo
from cl_interp.result_files.summary import FORMAT, SUMMARY, read_summary
from cl_interp.result_files.tables import MAIN_TABLES, MainTables
from cl_interp.store.findings import Findings
from cl_interp.store.folder import Folder

REPORT = "report.html"
INITIAL = "initial"
"""The folder of the study of what the initial model knew."""
MAIN_FILES = (SUMMARY, "features.parquet", REPORT)
RUN = "report-data/run.json"


@dataclass(frozen=True, repr=False, eq=False)
class SavedResult:
    """The part of a `Result` that is data. The report is drawn from this alone."""

    folder: Path
    summary: dict[str, Any]
    """The content of `summary.json`."""
    tables: dict[str, pd.DataFrame]
    """Every table, by the name of its file."""
    description: RunInfo | None = None
    """None in a result of format 1, which had none."""
    catalogue_tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The other files that the analyses made."""

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Open a finished run, of this release or an earlier one. It computes nothing and changes
        nothing, so the folder may be read-only, or a copy."""
        folder = Path(folder).expanduser().resolve()
        summary = read_summary(folder)
        try:
            if summary["format"] < FORMAT:
                names = ["features", *sorted(x.stem for x in folder.glob("tables/[!.]*.parquet"))]
                return cls(folder, summary, _read_tables(folder, names))
            run = RunInfo.model_validate_json((folder / RUN).read_bytes())
            names = [table_name(x.name, table) for x in run.analyses for table in x.tables]
            return cls(
                folder,
                summary,
                _read_tables(folder, MAIN_TABLES + names),
                run,
                {
                    name: pd.read_parquet(folder / _catalogue_file(name))
                    for name in CATALOGUE_TABLES
                },
                {name: (folder / name).read_bytes() for x in run.analyses for name in x.files},
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"A file of the results in {folder} is missing or damaged ({error!s:.200}). Copy "
                "the folder whole, or run its study again."
            ) from error

    @property
    def features(self) -> pd.DataFrame:
        """A row for each account, feature and checkpoint, as in `features.parquet`."""
        return self.tables["features"]

    @property
    def run(self) -> RunInfo:
        """The `description`, for a step that cannot do without it."""
        if self.description is None:
            raise InputError(
                f"{self.folder} is from an earlier release, so it has its summary, tables, report "
                "and store, but no features or figures that this release can read. To add those: "
                "cl-interp run FOLDER --out FOLDER"
            )
        return self.description

    @cached_property
    def main_tables(self) -> MainTables:
        """The tables that every run has, as named fields."""
        return MainTables(**{name: self.tables[name] for name in MAIN_TABLES})

    @cached_property
    def catalogue(self) -> Catalogue:
        """The tables behind the report's views of features, classes and images."""
        _ = self.run
        return Catalogue(**self.catalogue_tables)

    def findings(self, analysis: AnalysisInfo) -> Findings:
        """What one of `run.analyses` found."""
        return Findings(
            {name: self.tables[table_name(analysis.name, name)] for name in analysis.tables},
            {name: self.summary[name] for name in analysis.summary},
            {name: self.files[name] for name in analysis.files},
        )

    def contents(self) -> dict[str, bytes | str]:
        """Every file but the report, by its path in the folder."""
        return {
            **{_table_file(name): table.to_parquet() for name, table in self.tables.items()},
            **self.files,
            **{_catalogue_file(name): x.to_parquet() for name, x in self.catalogue_tables.items()},
            RUN: self.run.model_dump_json(indent=1),
            SUMMARY: strict_json(self.summary),
        }


def table_name(analysis: str, table: str) -> str:
    """The name of an analysis's table among all the tables."""
    return f"{analysis}_{table}"


def keep_earlier_format(folder: Folder) -> None:
    """Copy results of an earlier format, which no run can make again, into `format-<n>/`."""
    version = FORMAT
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        version = int(json.loads((folder.path / SUMMARY).read_bytes())["format"])
    for name in folder.published() if version < FORMAT else ():
        if (folder.path / name).is_file():
            folder.write(f"format-{version}/{name}", (folder.path / name).read_bytes(), keep=True)


def _table_file(name: str) -> str:
    return "features.parquet" if name == "features" else f"tables/{name}.parquet"


def _catalogue_file(name: str) -> str:
    return f"report-data/{name}.parquet"


def _read_tables(folder: Path, names: list[str]) -> dict[str, pd.DataFrame]:
    return {name: pd.read_parquet(folder / _table_file(name)) for name in names}
