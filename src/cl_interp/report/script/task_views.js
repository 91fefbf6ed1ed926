// The list of tasks, one task, and the parts of the overview and of a task that show features.
import { classTable } from "./class_views.js";
import { el, note } from "./dom.js";
import { counted, fixed, percent } from "./format.js";
import { forgottenImages } from "./image_views.js";
import { address, given, link, stepLinks } from "./links.js";
import { mainSite, ofTokens, rowOf, rowsOf, run, spanOf, worded } from "./run.js";
import { dataTable } from "./tables.js";
import {
  BLAME_UNIT,
  concept,
  fateWords,
  NAMING,
  tile,
  tileRow,
  topTiles,
  trustWords,
} from "./tiles.js";
import { forgottenPassages, lostTokens } from "./token_views.js";

export function template(id) {
  return document.getElementById(id)?.content.cloneNode(true);
}

function classesOf(task) {
  return rowsOf("classes", { task }).map(({ label }) => run.labels[label]).join(", ");
}

function taskAddress({ task, site, after }) {
  return address(["task", task], { site, after });
}

export function tasksView() {
  if (run.oneDataSet) return taskView([0], {});
  const last = run.accuracy.length - 1;
  const accuracy = (title, checkpoint) => ({
    title,
    value: ({ task }) => 100 * run.accuracy[checkpoint(task)][task],
    text: ({ task }) => fixed(100 * run.accuracy[checkpoint(task)][task], 1),
  });
  const columns = [
    {
      title: "task",
      value: ({ task }) => task,
      show: (x) => link(taskAddress(x), {}, `Task ${x.task}`),
    },
    !ofTokens && { title: "classes", value: ({ task }) => classesOf(task) },
    !ofTokens && { title: worded("test images"), value: ({ images }) => images },
    accuracy("accuracy when learned (%)", (task) => task),
    accuracy("at the end (%)", () => last),
  ].filter(Boolean);
  return [el("h1", {}, "Tasks"), dataTable("tasks", columns, run.tasks), template("finding")];
}

export function taskView([number], query) {
  const place = run.tasks.findIndex(({ task }) => task === Number(number));
  if (place < 0) return null;
  const { task, later } = run.tasks[place];
  const pairs = run.pairs.filter((pair) => pair.task === task);
  const site = query.site ?? mainSite();
  const after = Number(query.after ?? later);
  const pair = pairs.find((x) => x.site === site && x.after === after) ?? pairs.at(-1);
  const several = pairs.some((x) => x.after !== later);
  const tab = (x) =>
    link(
      taskAddress(x),
      { "aria-current": x === pair && "page" },
      x.site,
      several && ` to checkpoint ${x.after}`,
    );
  return [
    stepLinks(run.tasks, place, ({ task }) => taskAddress({ task })),
    el("h1", {}, run.oneDataSet ? "The account" : `Task ${task}`),
    pairs.length > 1 && el("nav", { class: "tabs", "aria-label": "Sites" }, pairs.map(tab)),
    pair ? template(`pair-${run.pairs.indexOf(pair)}`) : [
      el("p", {}, "No later checkpoint is compared with this task's own, so it has no account."),
      !ofTokens && WIDGETS.classes({ task }),
    ],
  ];
}

/** A pair's leading features, each with the task's images on which it is largest. */
function leadingConcepts({ task, site, after }, most, images, words) {
  const top = Map.groupBy(rowsOf("concepts", { task, site, after }), ({ feature }) => feature);
  return [...top].slice(0, most).map(([feature, examples]) => {
    const fate = rowOf("fates", { task, site, after, feature });
    const said = words(fate, rowOf("features", { site, feature }));
    return concept(
      { site, feature },
      said,
      tileRow(examples.slice(0, images).map((x) => tile(x)), images),
    );
  });
}

function allFeatures(text, { site, task }) {
  return link(address(["features"], { site, task }), {}, text);
}

export const WIDGETS = {
  leading(pair) {
    if (!pair) return stableConcepts();
    const words = (fate, feature) => `${fateWords(fate.fate)}; ${trustWords(feature)}`;
    const rows = leadingConcepts(pair, 4, 6, words);
    const where = run.oneDataSet ? "" : ` in task ${pair.task}`;
    return [
      el("h2", {}, `Concepts most to blame${where}`),
      rows.length
        ? rows
        : el("p", {}, "No feature is blamed. The causes do not depend on features."),
      rows.length > 0 && note(
        `Each is a pattern found without labels, named by ${NAMING}. Beside it are the test ${run.example}s${where} that excite it most. `,
        allFeatures("See all features", pair),
        ".",
      ),
    ];
  },

  classes({ task }) {
    if (ofTokens) return lostTokens({ task }, 10);
    const table = classTable(`task-${task}-classes`, rowsOf("classes", { task }), 10);
    return [el("h2", {}, "Classes"), table];
  },

  concepts(pair) {
    const words = (fate, feature) =>
      (fate.blame == null ? "" : `Blame ${fixed(fate.blame, ofTokens ? 4 : 2)}; `) +
      `${fateWords(fate.fate)}; strength × ${fixed(fate.strength)}; ${trustWords(feature)}.`;
    const rows = leadingConcepts(pair, 10, run.example === "image" ? 8 : 3, words);
    return rows.length > 0 && [
      rows,
      note(
        `The leading features ${
          spanOf(pair.task, pair.after)
        }, with the task's test ${run.example}s on which each is largest. Blame is in ${BLAME_UNIT}, over the task's training ${run.example}s. `,
        allFeatures("See all features", pair),
        ".",
      ),
    ];
  },

  forgotten: (
    { task },
  ) => (ofTokens ? forgottenPassages({ task }, 3) : forgottenImages({ task }, 26)),
};

function stableConcepts() {
  const features = rowsOf("features", { site: mainSite() }).filter(({ frequency }) =>
    frequency > 0
  );
  const leading = features.sort((a, b) => b.stability - a.stability).slice(0, 4);
  const words = (x) =>
    `fires on ${percent(x.frequency)} of the test ${run.example}s; ${trustWords(x)}`;
  return leading.length > 0 && [
    el("h2", {}, "Some of its concepts"),
    leading.map((x) => concept(x, words(x), topTiles(x, 6))),
    note(
      `None is blamed. These are the most stable of ${
        counted(features.length, "pattern")
      } found without labels at the site `,
      given(mainSite()),
      `, each named by ${NAMING}. `,
      allFeatures("See all", {}),
      ".",
    ),
  ];
}
