// Tables that sort, page and export.
import { el } from "./dom.js";
import { counted } from "./format.js";
import { csvButton, latexButton } from "./saving.js";
import { explainHeading } from "./terms.js";

const collator = new Intl.Collator("en", { numeric: true });

/**
 * Each column has a `title`, and functions of a row: its `value`, a number or text, by which it
 * sorts; optionally its `text`; and optionally what to `show`. One with no value is not exported.
 */
export function dataTable(name, columns, rows, { size = 50, sort = "", sorted } = {}) {
  const body = el("tbody");
  const count = el("span", { class: "count", "aria-live": "polite" });
  const more = el("button", { type: "button", click: () => showUpTo(body.rows.length + size) });
  const headings = columns.map(heading);
  let order = rows;

  function isNumeric(column) {
    return Boolean(column.value) && rows.some((row) => typeof column.value(row) === "number");
  }

  function heading(column) {
    const first = isNumeric(column) ? "-" : "";
    const click = () => {
      const again = sort === first + column.title;
      sort = (again ? (first ? "" : "-") : first) + column.title;
      sorted?.(sort);
      arrange();
    };
    const label = column.value
      ? el("button", { type: "button", click }, column.title)
      : column.title;
    return explainHeading(el("th", { scope: "col", class: first && "number" }, label));
  }

  /** `sort` is a column's title, after a minus if it descends. Missing values go last. */
  function arrange() {
    const sign = sort.startsWith("-") ? -1 : 1;
    const chosen = columns.find((x) => x.value && x.title === sort.replace(/^-/, ""));
    headings.forEach((cell, place) => {
      cell.ariaSort = columns[place] !== chosen ? null : sign > 0 ? "ascending" : "descending";
    });
    const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
    order = !chosen ? rows : rows.map((row) => [chosen.value(row), row])
      .sort(([a], [b]) => (a == null) - (b == null) || sign * compare(a, b))
      .map(([, row]) => row);
    body.replaceChildren();
    showUpTo(size);
  }

  function showUpTo(last) {
    for (const row of order.slice(body.rows.length, last)) {
      const cell = (column, place) =>
        el("td", { class: headings[place].className }, column.show?.(row) ?? textOf(column, row));
      body.append(el("tr", {}, columns.map(cell)));
    }
    const left = rows.length - body.rows.length;
    count.textContent = left ? `${body.rows.length} of ${counted(rows.length, "row")}` : "";
    more.textContent = `Show ${Math.min(left, size)} more`;
    more.hidden = !left;
  }

  const exported = columns.filter((column) => column.value);
  const grid = (cell) => [
    exported.map((column) => column.title),
    ...order.map((row) => exported.map((column) => cell(column, row))),
  ];
  const alignment = exported.map((column) => (isNumeric(column) ? "r" : "l")).join("");
  arrange();
  const table = el("table", {}, el("thead", {}, el("tr", {}, headings)), body);
  return el(
    "div",
    {},
    el("div", { class: "scroll" }, table),
    el(
      "div",
      { class: "tools" },
      count,
      more,
      csvButton(name, () => grid((column, row) => column.value(row))),
      latexButton(name, () => grid(textOf), alignment),
    ),
  );
}

function textOf(column, row) {
  return column.text ? column.text(row) : String(column.value(row) ?? "");
}

/** A table that came as plain HTML, whose cells carry their numbers. */
export function fromPlainTable(name, table) {
  const valueOf = (cell) => {
    if (cell.classList.contains("undefined")) return null;
    return "n" in cell.dataset ? Number(cell.dataset.n) : cell.textContent;
  };
  const columns = [...table.tHead.rows[0].cells].map((cell, place) => ({
    title: cell.textContent,
    value: (row) => valueOf(row.cells[place]),
    text: (row) => row.cells[place].textContent,
  }));
  const rows = [...table.tBodies[0].rows];
  return dataTable(name, columns, rows, { size: "whole" in table.dataset ? rows.length : 25 });
}
