"""Tables as CSV and LaTeX, in which a user's text stays text."""

import re
from typing import Any

import pandas as pd

from cl_interp.report.page import Table, cell

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`-"},  # These would join what precedes.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "²": "$^2$",
    "°": r"$^\circ$",
    "→": r"$\to$",
}


def as_csv(table: pd.DataFrame) -> str:
    """With all its digits. Text that a spreadsheet would run as a formula gets a leading '."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    words = table.select_dtypes(exclude="number").columns
    safe = table.apply(lambda column: column.map(inert) if column.name in words else column)
    return safe.rename(columns=inert).to_csv(index=False)


def as_latex(block: Table) -> str:
    """A `tabular` for the booktabs package, with the numbers as the report rounds them."""
    table = block.table

    def line(cells: Any) -> str:
        return (
            " & ".join(" ".join(text.split()).translate(str.maketrans(_LATEX)) for text in cells)
            + r" \\"
        )

    def shown(value: Any, column: Any) -> str:
        return (
            ""
            if pd.api.types.is_scalar(value) and pd.isna(value)
            else cell(value, block.formats.get(column))[0]
        )

    alignment = "".join("r" if kind.kind in "iuf" else "l" for kind in table.dtypes)
    rows = (line(map(shown, row, table.columns)) for row in table.itertuples(index=False))
    heading = line(str(name).replace("_", " ") for name in table.columns)
    lines = [f"\\begin{{tabular}}{{{alignment}}}", r"\toprule", heading, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
