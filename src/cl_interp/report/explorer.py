"""The report: one file with an overview, and a view for each task, class, feature and image."""

from dataclasses import dataclass, field

from cl_interp.catalogue.stage import Catalogue
from cl_interp.report import names
from cl_interp.report.overview import overview
from cl_interp.report.page import notebook_frame, templates
from cl_interp.report.page_data import page_data
from cl_interp.report.sections import Sections
from cl_interp.result_files.saved import SavedResult


@dataclass(frozen=True)
class View:
    """One view of the report on its own. It displays in a notebook."""

    html: str = field(repr=False)
    """A whole page, which needs no network."""

    def _repr_html_(self) -> str:
        return notebook_frame(self.html)


def report(result: SavedResult, sections: Sections) -> str:
    """The whole report."""
    return _render(
        result,
        overview=overview(result),
        sections=sections,
        data=page_data(result, result.catalogue),
        draws=True,
    )


def single_view(result: SavedResult, catalogue: Catalogue, address: str) -> View:
    """The view at an address, from the part of the catalogue that it needs."""
    return View(_render(result, data=page_data(result, catalogue, True) | {"start": address}))


def _render(result: SavedResult, **content: object) -> str:
    title = names.title(result.run.manifest)
    return templates().get_template("explorer.html").render(title=title, **content)
