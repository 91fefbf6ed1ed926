// The list of classes, and one class.
import { el, note } from "./dom.js";
import { filtered, matches } from "./filters.js";
import { counted, fixed, percent } from "./format.js";
import { forgottenImages } from "./image_views.js";
import { lineChart } from "./lines.js";
import { address, classLink, className, predictedLink, stepLinks, taskLink } from "./links.js";
import { isForgotten, laterOf, mainSite, rowsOf, run, spanOf, worded } from "./run.js";
import { dataTable } from "./tables.js";
import { concept, tile, tiles, topTiles } from "./tiles.js";

export function numberColumn(title, value, digits = 2, factor = 1) {
  const scaled = (
    row,
  ) => (value(row) == null ? null : Number((factor * value(row)).toPrecision(6)));
  return { title, value: scaled, text: (row) => fixed(scaled(row), digits) };
}

export function classTable(name, classes, size, options = {}) {
  const spans = new Set(classes.map(({ task }) => task));
  const columns = [
    { title: "class", value: (x) => className(x.task, x.label), show: classLink },
    spans.size > 1 && { title: "task", value: (x) => x.task, show: (x) => taskLink(x.task) },
    { title: worded("test images"), value: (x) => x.images },
    numberColumn("accuracy before (%)", (x) => x.before, 0, 100),
    numberColumn("after (%)", (x) => x.after, 0, 100),
    numberColumn("fall", (x) => x.before - x.after, 0, 100),
    {
      title: "mostly taken for",
      value: (x) => run.labels[x.taken_for] ?? null,
      show: (x) =>
        x.taken_for == null
          ? "–"
          : [predictedLink(x.task, x.taken_for), ` (${x.taken_for_count} of ${x.forgotten})`],
    },
  ].filter(Boolean);
  const when = spans.size === 1
    ? `Accuracy on each class's test ${run.example}s, ${spanOf(classes[0].task)}.`
    : worded(
      "Accuracy on each class's test images, at the checkpoint that learned it and at the one that it is compared with.",
    );
  return [
    dataTable(name, columns, classes, { size, ...options, sort: options.sort ?? "-fall" }),
    note(`${when} The last column counts only the ${run.example}s that went from right to wrong.`),
  ];
}

export function classesView(_, query) {
  const draw = ({ q, sort }, keep) => {
    const found = rowsOf("classes").filter(({ label }) => matches(run.labels[label], q));
    return classTable("classes", found, 50, { sort, sorted: (sort) => keep({ sort }) });
  };
  return [el("h1", {}, "Classes"), filtered("classes", query, { q: { label: "Search" } }, draw)];
}

export function classView(parts) {
  const [task, label] = parts.map(Number);
  const classes = rowsOf("classes");
  const place = classes.findIndex((x) => x.task === task && x.label === label);
  if (place < 0) return null;
  const own = classes[place];
  const accuracy = own.accuracy.map((x) => (x == null ? null : 100 * x));
  const kept = rowsOf("images", { task, label }).filter((x) =>
    !isForgotten(x) && x.predicted[laterOf(task) - task] === label
  );
  const caption = `Accuracy on its ${
    counted(own.images, `test ${run.example}`)
  }, from the checkpoint that learned it.`;
  return [
    stepLinks(classes, place, (x) => address(["class", x.task, x.label])),
    el("h1", {}, `Class: ${className(task, label)}`),
    el("p", { class: "finding" }, classFinding(own)),
    el(
      "div",
      { class: "columns" },
      el(
        "div",
        {},
        lineChart(`class-${task}-${label}`, "accuracy (%)", { accuracy }, [0, 100], caption),
      ),
      el("div", {}, classFeatures(own)),
    ),
    forgottenImages({ task, label }, 39),
    kept.length > 0 && [
      el("h2", {}, `Right at checkpoint ${laterOf(task)}`),
      tiles(kept.slice(0, 26).map((x) => tile(x, { captions: () => [] }))),
    ],
  ];
}

function classFinding({ task, before, after, forgotten, taken_for, taken_for_count }) {
  const learned = !run.oneDataSet && ["Learned in ", taskLink(task), ". "];
  if (laterOf(task) === task) {
    return [learned, `Its accuracy is ${percent(after)}, and no task follows.`];
  }
  return [
    learned,
    `Its accuracy went from ${percent(before)} to ${percent(after)}, ${spanOf(task)}. `,
    forgotten > 0 && [
      `Of its test ${run.example}s, ${forgotten} went from right to wrong, and ${taken_for_count} of those ${
        taken_for_count === 1 ? "is" : "are"
      } taken for `,
      predictedLink(task, taken_for),
      ".",
    ],
  ];
}

function classFeatures({ task, label }) {
  const compared = laterOf(task) > task;
  const by = compared ? "fall" : "before";
  const leading = rowsOf("support", { task, label, site: mainSite() })
    .filter((x) => x[by] > 0).sort((a, b) => b[by] - a[by]).slice(0, 4);
  const words = (x) =>
    `adds ${fixed(x.before)}` + (compared ? `, and later ${fixed(x.after)}` : "");
  return leading.length > 0 && [
    el("h2", {}, compared ? "Features whose support fell most" : "Features that support it"),
    leading.map((x) => concept(x, words(x), topTiles(x, 5))),
    note(
      worded(
        "What each feature adds to the margin of this class's test images, in logits, beside its own top images.",
      ),
    ),
  ];
}
