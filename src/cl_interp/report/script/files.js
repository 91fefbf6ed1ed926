// The text of exported tables. `cl-interp export` follows the same rules.

const FORMULA = /^(\s*[=+\-@＝＋－＠]|[\t\r\n])/;
const LATEX = {
  "\\": "\\textbackslash{}",
  "~": "\\textasciitilde{}",
  "^": "\\textasciicircum{}",
  "<": "\\textless{}",
  ">": "\\textgreater{}",
  "|": "\\textbar{}",
  "−": "$-$",
  "²": "$^2$",
  "°": "$^\\circ$",
  "→": "$\\to$",
};

/** Rows of numbers, text and nulls. Text that a spreadsheet would run gets a leading '. */
export function csv(rows) {
  const field = (value) => {
    if (typeof value !== "string") return value ?? "";
    const text = FORMULA.test(value) ? `'${value}` : value;
    return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  return rows.map((row) => row.map(field).join(",") + "\n").join("");
}

/** A `tabular` for the booktabs package. The first row is the heading. */
export function latex([heading, ...rows], alignment) {
  const escape = (character) => {
    if ("&%$#_{}".includes(character)) return `\\${character}`;
    return "[]*`-".includes(character) ? `{${character}}` : LATEX[character] ?? character;
  };
  const cell = (text) => [...text.trim().replace(/\s+/g, " ")].map(escape).join("");
  const line = (row) => row.map(cell).join(" & ") + " \\\\";
  const top = [`\\begin{tabular}{${alignment}}`, "\\toprule", line(heading), "\\midrule"];
  return [...top, ...rows.map(line), "\\bottomrule", "\\end{tabular}", ""].join("\n");
}

export function fileStem(text) {
  return (text.toLowerCase().match(/[a-z0-9]+/g) ?? ["untitled"]).join("-").slice(0, 80);
}
