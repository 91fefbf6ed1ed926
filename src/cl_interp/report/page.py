"""A page is a list of sections, each with a finding and the blocks that support it.

All strings are shown as text. Sections and blocks also display in a notebook.
"""

import base64
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral, Real
from typing import Any

import jinja2
import pandas as pd
import plotly.graph_objects as go
from markupsafe import escape
from plotly.offline import get_plotlyjs
from torch import Tensor

from cl_interp.data.images import webp
from cl_interp.files import strict_json as strict_json
from cl_interp.report.scripts import bundled


class Block:
    """Something that a section holds."""

    def _repr_html_(self) -> str:
        return notebook_frame(page("", [Section("", "", [self])]))


@dataclass(frozen=True)
class Figure(Block):
    """A plotly figure, with one sentence on how to read it. Pass users' text through `literal`."""

    figure: go.Figure
    caption: str
    half: bool = False
    """Whether it may share a row with another."""
    name: str = ""
    """The stem of its exported files. By default that follows its section's title and its y
    axis's."""

    def _ipython_display_(self) -> None:
        self.figure.show()
        print(self.caption)


@dataclass(frozen=True)
class Table(Block):
    """A sortable table. A missing value shows as "undefined"."""

    table: pd.DataFrame
    caption: str = ""
    formats: Mapping[str, str] = field(default_factory=dict)
    """A format such as ".1%" for any column of numbers. The default is three significant digits."""
    whole: bool = False
    """Whether to show every row at once, however many."""
    name: str = ""
    """The stem of its exported files."""


@dataclass(frozen=True)
class Strip:
    """A row of images, (image, colour, y, x) in bytes, with a label under each."""

    title: str
    images: Tensor
    labels: Sequence[str] = ()
    note: str = ""


@dataclass(frozen=True)
class Gallery(Block):
    """Rows of images."""

    strips: Sequence[Strip]
    caption: str = ""


@dataclass(frozen=True)
class Html(Block):
    """Blocks that `blocks_html` has rendered. Unlike all other strings, `html` is not escaped."""

    html: str
    figures: Sequence[str]
    """Each of its plotly figures, as JSON."""


@dataclass(frozen=True)
class Widget(Block):
    """A place that the report's script fills from the catalogue. Elsewhere it stays empty."""

    kind: str
    subject: Any


@dataclass(frozen=True)
class Section(Block):
    """A title, the finding in plain words, and blocks: figures, tables, galleries, paragraphs,
    and further sections."""

    title: str
    finding: str
    blocks: Sequence[Block | str] = ()
    folded: bool = False
    """Whether the reader must click to see the blocks."""

    def _repr_html_(self) -> str:
        return notebook_frame(page("", [self]))


def leaves(block: Block | str) -> Iterator[Block | str]:
    """The blocks that are no sections, at any depth. Rendered ones give their figures."""
    if isinstance(block, Section):
        for inner in block.blocks:
            yield from leaves(inner)
    elif isinstance(block, Html):
        yield from (Figure(go.Figure(json.loads(figure)), "") for figure in block.figures)
    else:
        yield block


def figures_in(block: Block | str) -> list[go.Figure]:
    """The plotly figures in a block, at any depth."""
    return [leaf.figure for leaf in leaves(block) if isinstance(leaf, Figure)]


def blocks_html(section: Section) -> str:
    """The blocks of a top-level section, as `page` renders them."""
    macros: Any = templates().get_template("blocks.html").module
    return "".join(macros.show(block, 3) for block in section.blocks)


def page(title: str, sections: Sequence[Section]) -> str:
    """One HTML file that needs no network."""
    draws = any(map(figures_in, sections))
    return templates().get_template("page.html").render(title=title, sections=sections, draws=draws)


def notebook_frame(html: str) -> str:
    """A page inside a frame, which keeps its styles and scripts apart from a notebook's."""
    return f'<iframe srcdoc="{escape(html)}" style="width:100%;height:640px;border:0"></iframe>'


def cell(value: Any, form: str | None) -> tuple[str, float | None]:
    """A value's text, and the number that it sorts by."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "undefined", None
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value), None
    plain = "d" if isinstance(value, Integral) else ",.0f" if abs(float(value)) >= 1000 else ".3g"
    number = float(f"{value:.6g}") if math.isfinite(value) else math.copysign(1e308, value)
    return format(value, form or plain).replace("-", "−"), number


def _sprite(images: Tensor) -> str:
    """Images side by side, as a data URL."""
    row = images.permute(1, 2, 0, 3).flatten(2)
    return "data:image/webp;base64," + base64.b64encode(webp(row)).decode()


@cache
def templates() -> jinja2.Environment:
    """The pages' templates, which escape all that they are given."""
    found = jinja2.Environment(
        loader=jinja2.PackageLoader("cl_interp.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    found.globals.update(
        plotly=get_plotlyjs, cell=cell, sprite=_sprite, loads=json.loads, bundled=bundled
    )
    found.filters["kind"] = lambda block: type(block).__name__
    found.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return found
