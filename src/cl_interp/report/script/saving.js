// The buttons that save a figure or a table.
import { el } from "./dom.js";
import { csv, fileStem, latex } from "./files.js";

/** One column of a two-column paper, 3.25 inches, in CSS pixels. */
export const COLUMN = 312;

function download(name, ending, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  el("a", { href, download: `${fileStem(name)}.${ending}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function saveButton(label, title, click) {
  return el("button", { type: "button", title, click }, label);
}

/** The mark at its start tells spreadsheets that the file is UTF-8. */
export function csvButton(name, rows) {
  const save = () => download(name, "csv", "text/csv", "\ufeff" + csv(rows()));
  return saveButton("CSV", "Save the data as CSV", save);
}

export function latexButton(name, rows, alignment) {
  const save = () => download(name, "tex", "text/x-tex", latex(rows(), alignment));
  return saveButton("LaTeX", "Save the table as LaTeX", save);
}

/** `source` gives the figure's SVG text, one column wide. */
export function figureTools(name, source, rows) {
  const saveSvg = async () => download(name, "svg", "image/svg+xml", await source());
  return el(
    "div",
    { class: "tools" },
    saveButton("SVG", "Save as SVG, one column of a paper wide", saveSvg),
    saveButton("PDF", "Print to PDF, one column wide", async () => printAlone(await source())),
    csvButton(name, rows),
  );
}

/** A browser writes PDF only by printing, so print a page that is the figure's size. */
function printAlone(source) {
  const figure = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  const size = ["width", "height"].map((side) => `${figure.getAttribute(side)}px`).join(" ");
  const frame = el("iframe", { id: "printed", style: "position:fixed;visibility:hidden" });
  document.getElementById("printed")?.remove();
  document.body.append(frame);
  const style = `@page { size: ${size}; margin: 0 } body { margin: 0 } svg { display: block }`;
  frame.contentDocument.body.append(el("style", {}, style), figure);
  frame.contentWindow.print();
}
