// Plotly's figures: drawn as they come into view, and saved at a paper's size.
import { COLUMN, figureTools } from "./saving.js";

const CONFIG = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };
const waiting = new WeakMap();
let drawing = Promise.resolve();

// One at a time, with a pause before each, so that the page responds at once.
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    drawing = drawing.finally(() => new Promise((resume) => setTimeout(resume)))
      .finally(() => target.isConnected && waiting.get(target)());
  }
}, { rootMargin: "800px" });

/** `drawn` is called with the plot and its figure once it is on the page. */
export function preparePlot(plot, name, drawn) {
  const source = plot.querySelector("script").textContent;
  plot.replaceChildren();
  waiting.set(plot, async () => {
    const figure = JSON.parse(source);
    // With nothing to drag, a swipe scrolls the page.
    const layout = { ...figure.layout, dragmode: false };
    await globalThis.Plotly.newPlot(plot, { ...figure, layout, config: CONFIG });
    drawn?.(plot, figure);
  });
  watcher.observe(plot);
  const tools = figureTools(name, () => paperSvg(source), () => plottedRows(JSON.parse(source)));
  plot.closest("figure").append(tools);
}

/** Free the plots of a view that is being left. */
export function dropPlots(root) {
  for (const plot of root.querySelectorAll(".plot")) {
    watcher.unobserve(plot);
    if (plot.childElementCount) globalThis.Plotly.purge(plot);
  }
}

async function paperSvg(source) {
  const { data, layout } = JSON.parse(source);
  const width = "xaxis2" in layout ? 2 * COLUMN : COLUMN;
  const height = Math.min(0.75 * (layout.height ?? 340), 1.2 * COLUMN);
  const small = { ...layout, font: { size: 9, family: "Helvetica, Arial, sans-serif" } };
  const url = await globalThis.Plotly.toImage({ data, layout: small }, {
    format: "svg",
    width,
    height,
  });
  return decodeURIComponent(url.slice(url.indexOf(",") + 1));
}

function plottedRows({ data, layout }) {
  const [x, y] = ["x", "y"].map((axis) => layout[`${axis}axis`]?.title?.text ?? axis);
  const rows = [["series", x, y, "value"]];
  for (const trace of data.filter((trace) => trace.mode !== "text")) {
    const [xs, ys] = [unpacked(trace.x), unpacked(trace.y) ?? layout.meta?.labels];
    const at = (i, j) => [trace.name, xs?.[j] ?? j, ys ? ys[i] : i];
    if (trace.z) {
      unpacked(trace.z).forEach((row, i) => row.forEach((z, j) => rows.push([...at(i, j), z])));
    } else (xs ?? ys ?? []).forEach((_, i) => rows.push([...at(i, i), null]));
  }
  const columns = data.some((trace) => trace.z) ? 4 : 3;
  return rows.map((row) => row.slice(0, columns).map(plainText));
}

/** Plotly packs NumPy's arrays as bytes. */
function unpacked(values) {
  if (!values?.bdata) return values;
  const [, kind, size] = values.dtype.match(/([fiu])(\d)/);
  const type = globalThis[`${{ f: "Float", i: "Int", u: "Uint" }[kind]}${8 * size}Array`];
  const flat = [...new type(Uint8Array.from(atob(values.bdata), (x) => x.charCodeAt(0)).buffer)];
  const [rows, width] = String(values.shape ?? "").split(",").map(Number);
  return width
    ? Array.from({ length: rows }, (_, i) => flat.slice(i * width, (i + 1) * width))
    : flat;
}

/** The inverse of the theme's `literal`. */
export function plainText(value) {
  if (typeof value !== "string") return value;
  return value.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
}
