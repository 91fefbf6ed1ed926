// Bringing a section's plain HTML to life.
import { preparePlot } from "./plots.js";
import { fromPlainTable } from "./tables.js";

function nameOf(element) {
  const heading = element.closest("section")?.querySelector("h1, h2, h3");
  return element.closest("figure").dataset.name || heading?.textContent || document.title;
}

export function enliven(root, drawn) {
  for (const plot of root.querySelectorAll(".plot")) preparePlot(plot, nameOf(plot), drawn);
  for (const table of root.querySelectorAll("table[data-plain]")) {
    table.parentElement.replaceWith(fromPlainTable(nameOf(table), table));
  }
}
