// Small line charts over the checkpoints. They draw in a millisecond, and need no library.
import { el, svg } from "./dom.js";
import { COLUMN, figureTools } from "./saving.js";

const HEIGHT = 180;
const PLOT = { left: 46, right: COLUMN - 10, top: 22, bottom: HEIGHT - 34 };
const LINE_COLOURS = ["#0072B2", "#8b949e"];

/** Round values that cover a range, to within a tenth of a step. */
export function ticks(low, high) {
  const rough = (high - low || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 2.5, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.floor(low / step + 0.1);
  const count = Math.max(Math.ceil(high / step - 0.1) - first, 1);
  return Array.from({ length: count + 1 }, (_, i) => Number(((first + i) * step).toPrecision(8)));
}

/** `series` has, by name, a value or null for each checkpoint. The axis covers `range` at least. */
export function lineChart(name, title, series, range, caption, axis = "checkpoint") {
  const lines = Object.entries(series);
  const known = [...range, ...lines.flatMap(([, values]) => values.filter((x) => x != null))];
  const levels = ticks(Math.min(...known), Math.max(...known));
  const count = lines[0][1].length;
  const x = (place) => PLOT.left + (PLOT.right - PLOT.left) * (place + 0.3) / (count - 0.4);
  const y = (value) =>
    PLOT.bottom + (PLOT.top - PLOT.bottom) * (value - levels[0]) / (levels.at(-1) - levels[0]);
  const label = (text, x, y, anchor = "middle", more = {}) =>
    svg("text", { x, y, "text-anchor": anchor, fill: "#22272e", ...more }, text);

  const trace = ([series, values], number) => {
    const colour = LINE_COLOURS[number];
    const step = (value, i) =>
      value == null ? "" : `${values[i - 1] == null ? "M" : "L"}${x(i)},${y(value)}`;
    const dot = (value, i) =>
      value != null &&
      svg(
        "circle",
        { cx: x(i), cy: y(value), r: 2.5, fill: colour },
        svg("title", {}, `${series} at ${axis} ${i}: ${Number(value.toPrecision(3))}`),
      );
    return [
      svg("path", {
        d: values.map(step).join(""),
        fill: "none",
        stroke: colour,
        "stroke-width": 1.5,
      }),
      values.map(dot),
      lines.length > 1 &&
      label(`● ${series}`, PLOT.left + 120 * number, 11, "start", { fill: colour }),
    ];
  };
  const chart = svg(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${COLUMN} ${HEIGHT}`,
      width: COLUMN,
      height: HEIGHT,
      role: "img",
      "aria-label": title,
      "font-size": 11.5,
      "font-family": "system-ui, Helvetica, sans-serif",
    },
    levels.map((level) => [
      svg("path", {
        d: `M${PLOT.left},${y(level)}H${PLOT.right}`,
        stroke: level ? "#e8eaed" : "#b8bec6",
      }),
      label(String(level).replace("-", "−"), PLOT.left - 5, y(level) + 3.5, "end"),
    ]),
    lines[0][1].map((_, i) =>
      i % Math.ceil(count / 12) === 0 && label(String(i), x(i), PLOT.bottom + 14)
    ),
    label(axis, (PLOT.left + PLOT.right) / 2, HEIGHT - 4),
    label(title, 0, 0, "middle", {
      transform: `translate(10 ${(PLOT.top + PLOT.bottom) / 2}) rotate(-90)`,
    }),
    lines.map(trace),
  );
  const rows = () => [
    [axis, ...Object.keys(series)],
    ...lines[0][1].map((_, i) => [i, ...lines.map(([, values]) => values[i])]),
  ];
  const tools = figureTools(name, () => new XMLSerializer().serializeToString(chart), rows);
  return el("figure", {}, chart, el("figcaption", {}, caption), tools);
}
