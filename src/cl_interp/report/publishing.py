"""Writing a page and the numbers behind it into a folder."""

from collections.abc import Mapping
from typing import Any

from cl_interp.files import strict_json
from cl_interp.result_files.saved import REPORT
from cl_interp.result_files.summary import SUMMARY
from cl_interp.store.folder import Folder

PAGE_FILES = (REPORT, SUMMARY)


def publish_page(
    folder: Folder, html: str, summary: Mapping[str, Any], others: Mapping[str, str] | None = None
) -> None:
    """Write `report.html`, `summary.json` and any other files, in place of the last such set."""
    with folder.locked():
        folder.publish({REPORT: html, SUMMARY: strict_json(summary), **(others or {})})
