// Figures are drawn one at a time, from the top, so that the page responds at once.
async function drawVisible() {
  for (const plot of document.querySelectorAll(".plot")) {
    const source = plot.querySelector("script");
    if (!source || plot.closest("details:not([open])")) continue;
    source.remove();
    const config = { responsive: true, displaylogo: false, displayModeBar: false };
    await Plotly.newPlot(plot, { ...JSON.parse(source.textContent), config });
    await new Promise((resume) => setTimeout(resume));
  }
}
document.addEventListener("toggle", drawVisible, true);
drawVisible();

// A click on a heading sorts by its column. Undefined values go last.
document.addEventListener("click", ({ target }) => {
  const heading = target.closest("th");
  if (!heading) return;
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const missing = (cell) => cell.classList.contains("undefined");
  const compare = (a, b) =>
    "n" in a.dataset && "n" in b.dataset
      ? a.dataset.n - b.dataset.n
      : a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  const cells = [...body.rows].map((row) => row.cells[heading.cellIndex]);
  cells.sort((a, b) => missing(a) - missing(b) || sign * compare(a, b));
  body.append(...cells.map((cell) => cell.parentNode));
});
