"""The files that a run leaves in its folder."""

from cl_interp.report.page import strict_json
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
