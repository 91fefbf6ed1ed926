"""A user's section in the form that a result keeps, so that the report needs none of their code."""

import json

from cl_interp.report.page import Html, Section, blocks_html, figures_in
from cl_interp.result_files.description import SavedSection


def saved_section(section: Section) -> SavedSection:
    """The section, with its blocks rendered."""
    return SavedSection(
        title=section.title,
        finding=section.finding,
        folded=section.folded,
        html=blocks_html(section),
        figures=[json.dumps(json.loads(x.to_json()), sort_keys=True) for x in figures_in(section)],
    )


def restored_section(saved: SavedSection) -> Section:
    """A section that gives the same page."""
    return Section(saved.title, saved.finding, [Html(saved.html, saved.figures)], saved.folded)
