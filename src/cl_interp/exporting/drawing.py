"""The report's plotly figures drawn again by matplotlib, which needs no browser to write a PDF."""

import html
import io
import re
import textwrap
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
import plotly.graph_objects as go
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MultipleLocator, PercentFormatter

from cl_interp.report.page import Gallery
from cl_interp.report.theme import INK, PALETTE

_STYLE = {
    "font.size": 7.5,
    "legend.fontsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "cl-interp",
    "pdf.fonttype": 42,
    "savefig.bbox": "standard",
}
_DASHES = {"dot": ":", "dash": "--"}
_LETTERS_PER_INCH = 17


class CannotDrawError(Exception):
    """A figure has more than bars, lines, histograms and heat maps on one pair of axes."""


@matplotlib.rc_context(_STYLE)
def saved(figure: Figure, kind: str) -> bytes:
    """The file's bytes, which are the same each time."""
    undated = {"Date": None} if kind == "svg" else {"CreationDate": None}
    figure.savefig(file := io.BytesIO(), format=kind, dpi=300, metadata=undated)
    return file.getvalue()


@matplotlib.rc_context(_STYLE)
def draw_figure(source: go.Figure, width: float) -> Figure:
    """The same data, colours and titles, `width` inches wide."""
    layout = source.layout
    if "xaxis2" in layout or "yaxis2" in layout:
        raise CannotDrawError("It has several panels.")
    height = min(width * (layout.height or 340) / 440, 0.9 * width + 1)
    figure = Figure(figsize=(width, height), layout="constrained")
    axes, colours = figure.add_subplot(), cycle(PALETTE)
    x, y = (_Scale(source, name) for name in "xy")
    bars = _Bars(source)
    for trace in source.data:
        colour = _colour(trace, colours)
        if trace.type == "bar":
            bars.draw(axes, trace, x, y, colour)
        elif trace.type in ("scatter", "scattergl"):
            _draw_lines(axes, trace, x, y, colour)
        elif trace.type == "heatmap":
            _draw_cells(axes, trace, x, y, width)
        elif trace.type == "histogram" and trace.x is not None:
            axes.hist(trace.x, trace.nbinsx or 30, color=colour, alpha=0.7, label=_text(trace.name))
        else:
            raise CannotDrawError(f"It has a trace of the type {trace.type!r}.")
    for shape in (x for x in layout.shapes if x.type == "line"):
        style = {"color": INK, "linewidth": 0.7, "linestyle": _DASHES.get(shape.line.dash, "-")}
        axes.axhline(shape.y0, **style) if shape.y0 == shape.y1 else axes.axvline(shape.x0, **style)
    x.label(axes, width)
    y.label(axes, height)
    labelled = {
        text: handle for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if layout.showlegend is not False and len(labelled) > 1:
        names = [text.removeprefix(" ") for text in labelled]
        columns = max(int(width * _LETTERS_PER_INCH // (max(map(len, names)) + 6)), 1)
        options = {"frameon": False, "columnspacing": 1, "handlelength": 1.4}
        figure.legend(
            labelled.values(), names, loc="outside upper center", ncols=columns, **options
        )
    return figure


@matplotlib.rc_context(_STYLE)
def draw_gallery(gallery: Gallery, width: float) -> Figure:
    """Each strip under its title."""
    strips = [strip for strip in gallery.strips if len(strip.images)]
    if not strips:
        raise CannotDrawError("It has no images.")
    most, (tall, wide) = max(len(strip.images) for strip in strips), strips[0].images.shape[2:]
    figure = Figure(
        figsize=(width, len(strips) * (width * tall / (wide * most) + 0.2)), layout="constrained"
    )
    for axes, strip in zip(figure.subplots(len(strips), squeeze=False)[:, 0], strips, strict=True):
        axes.imshow(
            strip.images.expand(-1, 3, -1, -1).permute(2, 0, 3, 1).flatten(1, 2).numpy(),
            interpolation="none",
        )
        axes.set_title(_shortened(strip.title, width), loc="left", size=7, pad=2)
        axes.set(xlim=(-0.5, most * wide - 0.5), frame_on=False, xticks=[], yticks=[])
    return figure


class _Scale:
    """One axis: of numbers, or of categories at the whole numbers."""

    def __init__(self, source: go.Figure, name: str) -> None:
        self.name, self.axis = name, source.layout[f"{name}axis"]
        values = [
            v
            for trace in source.data
            if name in trace and trace[name] is not None
            for v in trace[name]
        ]
        is_named = self.axis.type == "category" or any(isinstance(value, str) for value in values)
        self.categories = (
            list(dict.fromkeys([*(self.axis.categoryarray or ()), *values])) if is_named else None
        )

    def places(self, values: Any) -> np.ndarray:
        if self.categories is None:
            return np.array(values, float)
        return np.array([self.categories.index(value) for value in values], float)

    def label(self, axes: Axes, inches: float) -> None:
        own, target = self.axis, getattr(axes, f"{self.name}axis")
        target.set_label_text(
            textwrap.fill(_text(own.title.text), int(inches * _LETTERS_PER_INCH * 0.85))
        )
        if own.type == "log":
            axes.set(**{f"{self.name}scale": "log"})
            low, high = sorted(target.get_view_interval())
            target.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
            target.set_major_formatter("{x:g}")
            target.set_minor_formatter("")
        elif own.range:
            axes.set(**{f"{self.name}lim": own.range})
        elif own.rangemode == "tozero":
            axes.set(**{f"{self.name}lim": (min(*target.get_view_interval(), 0), None)})
        if self.categories is not None:
            names = [_shortened(_text(name), 2.0) for name in self.categories]
            target.set_ticks(range(len(names)), names)
            if (
                self.name == "x"
                and len(names) * (max(map(len, names)) + 1) > 0.85 * inches * _LETTERS_PER_INCH
            ):
                target.set_ticks(
                    range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor"
                )
        elif own.ticktext or own.tickvals == ():
            target.set_ticks(own.tickvals, list(map(_text, own.ticktext or ())))
        elif isinstance(own.dtick, int | float):
            (low, high), step = target.get_view_interval(), own.dtick
            target.set_major_locator(MultipleLocator(step * (1 + abs(high - low) // (12 * step))))
        if (own.tickformat or "").endswith("%"):
            target.set_major_formatter(PercentFormatter(1, 0))
        if own.autorange == "reversed":
            target.set_inverted(True)


class _Bars:
    """Draws bars side by side, stacked, or over one another, as the figure says."""

    def __init__(self, source: go.Figure) -> None:
        self._mode = source.layout.barmode or "group"
        self._count, self._drawn = sum(trace.type == "bar" for trace in source.data), 0
        self._ends: dict[tuple[float, bool], float] = {}

    def draw(self, axes: Axes, trace: Any, x: _Scale, y: _Scale, colour: Any) -> None:
        flat = trace.orientation == "h"
        places = y.places(trace.y) if flat else x.places(trace.x)
        lengths = np.nan_to_num(np.array(trace.x if flat else trace.y, float))
        base = np.zeros(len(lengths)) + np.array(0 if trace.base is None else trace.base, float)
        size = 0.8 / self._count if self._mode == "group" else 0.8
        if self._mode == "group":
            places = places + size * (self._drawn - (self._count - 1) / 2)
        elif self._mode != "overlay":
            keys = list(zip(places, lengths < 0, strict=True))
            base = np.array([self._ends.get(key, 0) for key in keys])
            self._ends.update(zip(keys, base + lengths, strict=True))
        errors = {"xerr" if flat else "yerr": _errors(trace.error_x if flat else trace.error_y)}
        style = {
            "color": colour,
            "label": _legend(trace),
            "error_kw": {"elinewidth": 0.7, "ecolor": INK},
        }
        (axes.barh if flat else axes.bar)(places, lengths, size, base, **errors, **style)
        axes.use_sticky_edges = False
        self._drawn += 1


def _draw_lines(axes: Axes, trace: Any, x: _Scale, y: _Scale, colour: Any) -> None:
    ys, mode = y.places(trace.y), trace.mode or "lines+markers"
    xs = np.arange(len(ys)) if trace.x is None else x.places(trace.x)
    if "text" in mode:
        for place, text in zip(zip(xs, ys, strict=True), trace.text, strict=True):
            axes.annotate(
                _text(text), place, (0, 2), textcoords="offset points", ha="center", size=7
            )
        axes.margins(y=0.1)
    if mode != "text":
        marker = ("D" if trace.marker.symbol == "diamond" else "o") if "markers" in mode else ""
        line = _DASHES.get(trace.line.dash, "-") if "lines" in mode else ""
        colour = colour[0] if isinstance(colour, list) else colour
        axes.plot(xs, ys, marker=marker, linestyle=line, color=colour, label=_legend(trace))
        if (errors := _errors(trace.error_y)) is not None:
            axes.errorbar(xs, ys, errors, fmt="none", color=colour, elinewidth=0.7)


def _draw_cells(axes: Axes, trace: Any, x: _Scale, y: _Scale, width: float) -> None:
    cells = np.array(trace.z, float)
    stops = [
        (place, _hex(colour))
        for place, colour in trace.colorscale or ((0, "white"), (1, PALETTE[0]))
    ]
    colours = LinearSegmentedColormap.from_list("cells", stops)
    image = axes.imshow(
        cells, colours, aspect="auto", vmin=trace.zmin, vmax=trace.zmax, interpolation="nearest"
    )
    if trace.showscale is not False:
        axes.figure.colorbar(image, label=_text(trace.colorbar.title.text)).outline.set_visible(
            False
        )
    if trace.texttemplate and cells.shape[1] <= 4 * width:
        form = re.search(r"z:(.*)\}", trace.texttemplate)
        for row, column in np.argwhere(~np.isnan(cells)):
            text = format(cells[row, column], form[1] if form else ".0f")
            ink = "white" if image.norm(cells[row, column]) > 0.6 else INK
            axes.text(column, row, text, ha="center", va="center", size=6.5, color=ink)


def _errors(bars: Any) -> np.ndarray | None:
    if bars.array is None:
        return None
    below = bars.array if bars.arrayminus is None else bars.arrayminus
    return np.nan_to_num(np.array([below, bars.array], float)).clip(min=0)


def _colour(trace: Any, spare: Any) -> Any:
    own = [
        trace[part].color for part in ("line", "marker") if part in trace and "color" in trace[part]
    ]
    chosen = next((colour for colour in own if colour is not None), None)
    if isinstance(chosen, str):
        return _hex(chosen)
    is_listed = chosen is not None and all(isinstance(colour, str) for colour in chosen)
    return list(map(_hex, chosen or ())) if is_listed else next(spare)


def _hex(colour: str) -> str:
    if colour.startswith("rgb"):
        return to_hex([float(part) / 255 for part in re.findall(r"[\d.]+", colour)[:3]])
    return colour


def _legend(trace: Any) -> str | None:
    """The space keeps matplotlib from hiding a name that begins with an underscore."""
    return (
        f" {_shortened(_text(trace.name), 2.5)}"
        if trace.name and trace.showlegend is not False
        else None
    )


def _text(markup: Any) -> str:
    """Plotly's markup as plain text."""
    return html.unescape(
        re.sub(r"<[^>]*>", "", str("" if markup is None else markup).replace("<br>", " "))
    )


def _shortened(text: str, inches: float) -> str:
    most = int(inches * _LETTERS_PER_INCH)
    return text if len(text) <= most else f"{text[: most - 1]}…"
