"""The files that a run leaves in its folder."""

import json
from contextlib import suppress

from cl_interp.report.page import strict_json
from cl_interp.report.summary import FORMAT
from cl_interp.result import Result
from cl_interp.store.folder import Folder

MAIN_FILES = ("summary.json", "features.parquet", "report.html")


def publish(result: Result, folder: Folder, report: bool) -> None:
    """Write the summary and tables, and perhaps the report. An outdated report does not stay."""
    files: dict[str, bytes | str] = {"summary.json": strict_json(result.summary)}
    for name, table in result.tables.items():
        files["features.parquet" if name == "features" else f"tables/{name}.parquet"] = (
            table.to_parquet()
        )
    for findings in result.context.findings.values():
        files |= findings.files
    if report or (folder.path / "report.html").exists():
        files["report.html"] = result.html()
    folder.publish(files)


def keep_earlier_format(folder: Folder) -> None:
    """Copy results of an earlier format, which no run can make again, into `format-<n>/`."""
    version = FORMAT
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        version = int(json.loads((folder.path / "summary.json").read_bytes())["format"])
    for name in folder.published() if version < FORMAT else ():
        if (folder.path / name).is_file():
            folder.write(f"format-{version}/{name}", (folder.path / name).read_bytes(), keep=True)
