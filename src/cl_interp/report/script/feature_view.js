// One feature: what it is, what became of it, and how far to trust it.
import { numberColumn } from "./class_views.js";
import { el, note } from "./dom.js";
import { fixed, percent } from "./format.js";
import { lineChart } from "./lines.js";
import { address, classLink, className, given, link, stepLinks } from "./links.js";
import { laterOf, ofTokens, rowOf, rowsOf, run, worded } from "./run.js";
import { dataTable } from "./tables.js";
import { BLAME_UNIT, concept, heatLayer, tile, tileRow, topTiles } from "./tiles.js";
import { tokensOfFeature } from "./token_views.js";

export function featureView([site, number]) {
  const key = { site, feature: Number(number) };
  const feature = rowOf("features", key);
  if (!feature) return null;
  const siblings = rowsOf("features", { site });
  const place = siblings.findIndex((x) => x.feature === key.feature);
  const name = `feature-${site}-${number}`;
  return [
    stepLinks(siblings, place, (x) => address(["feature", site, x.feature])),
    el("h1", {}, `Feature ${feature.feature}: ${feature.name}`),
    el(
      "p",
      { class: "finding" },
      site === "features" ? "In the last layer before the head" : ["At the site ", given(site)],
      `, it fires on ${percent(feature.frequency)} of all test ${run.example}s. ${
        courseWords(feature)
      } ${stabilityWords(feature)}`,
    ),
    el(
      "div",
      { class: "columns" },
      el("div", {}, exampleBands(key), run.example === "image" && heatMaps(key)),
      el("div", {}, (ofTokens ? tokensOfFeature : classesOfFeature)(key, name)),
    ),
    el("h2", {}, "Through the run"),
    el("div", { class: "charts" }, historyCharts(key, name), stepChart(key, name)),
    fatesOfFeature(key, name),
    el(
      "div",
      { class: "columns" },
      el("div", {}, neighboursOf(key)),
      el("div", {}, controlsOf(feature)),
    ),
  ];
}

function courseWords({ appears, fades, returns }) {
  const events = [
    appears >= 0 && `appears at checkpoint ${appears}`,
    fades >= 0 && `fades to under half of its strength at checkpoint ${fades}`,
    returns >= 0 && `returns at checkpoint ${returns}`,
  ].filter(Boolean);
  return `It ${events.join(", then ") || "keeps over half of its strength through the run"}.`;
}

function stabilityWords({ stability }) {
  if (stability == null) return "";
  return stability > run.stable ? "It is stable." : "It is not stable, so do not lean on it.";
}

function exampleBands(key) {
  const examples = rowsOf("examples", key);
  const captions = (value) => (image) => [run.labels[image.label], fixed(value, 1)];
  const bands = [...Map.groupBy(examples, ({ band }) => band)].sort(([a], [b]) => a - b);
  const title = (band) =>
    band
      ? `${percent((run.bands - band) / run.bands)} to ${
        percent((run.bands - band + 1) / run.bands)
      } of its peak`
      : "Largest";
  const rows = ([band, own]) =>
    el(
      "div",
      { class: "band" },
      title(band),
      tileRow(own.map((x) => tile(x, { captions: captions(x.value) })), 8),
    );
  return [
    el("h2", {}, "Examples across its range"),
    examples.length
      ? bands.map(rows)
      : el("p", {}, worded("It fires on none of the images that the report holds.")),
    note(
      ofTokens
        ? "Yellow marks where it fires, and the number is its value at the last token before the underlined one."
        : worded("Test images of all tasks, each with its class and the feature's value."),
      " After the largest, they are drawn at random.",
    ),
  ];
}

function heatMaps(key) {
  const examples = rowsOf("examples", key).filter(({ heat }) => heat);
  if (!examples.length) {
    return note("It has no heat maps: those need a site with a grid of positions.");
  }
  const maps = (title, which) => {
    const at = ({ task }) => [`checkpoint ${which ? laterOf(task) : task}`];
    const row = examples.map((x) => tile(x, { heat: heatLayer(x, which), captions: at }));
    return el("div", { class: "band" }, title, tileRow(row, 5));
  };
  return [
    el("h2", {}, "Where it is"),
    maps("When the image's task was learned", 0),
    maps("Later", 1),
    note("Yellow marks where each checkpoint, alone, shows the feature, on one scale for all."),
  ];
}

function classesOfFeature(key, name) {
  const first = { title: "class", value: (x) => className(x.task, x.label), show: classLink };
  const firing = [
    first,
    numberColumn("fires on (%)", (x) => x.fires, 0, 100),
    numberColumn("share (%)", (x) => x.share, 0, 100),
  ];
  const supported = rowsOf("support", key).filter(({ before }) => before >= 0.005);
  const support = [
    first,
    numberColumn("when learned", (x) => x.before),
    numberColumn("later", (x) => (laterOf(x.task) > x.task ? x.after : null)),
  ];
  return [
    el("h2", {}, "Classes that it fires on"),
    dataTable(`${name}-firing`, firing, rowsOf("firing", key)),
    note(
      worded(
        "How many of the class's test images it fires on, and the class's share of its total value.",
      ),
    ),
    el("h2", {}, "Classes that it supports"),
    supported.length === 0 ? el("p", {}, "None was found.") : [
      dataTable(`${name}-support`, support, supported, { size: 6, sort: "-when learned" }),
      note(worded("What it adds to the margin of the class's test images, in logits.")),
    ],
  ];
}

function historyCharts(key, name) {
  const history = rowsOf("history", key);
  const of = (column, factor = 1) =>
    history.map((x) => (x[column] == null ? null : factor * x[column]));
  return [
    lineChart(
      `${name}-strength`,
      "strength (% of its greatest)",
      { strength: of("strength", 100) },
      [0, 100],
      "It fades as its direction gets shorter.",
    ),
    lineChart(
      `${name}-recoverability`,
      "recoverability (R²)",
      { feature: of("recoverability"), "shuffled control": of("shuffled") },
      [0, 1],
      worded(
        "Recoverability on all test images. If it stays high, the feature is hidden and not lost.",
      ),
    ),
    lineChart(
      `${name}-turn`,
      "turn (degrees)",
      { turn: of("turn") },
      [0, 90],
      "The angle from its direction when strongest. There is none where under half is left.",
    ),
    lineChart(
      `${name}-capacity`,
      "capacity (dimensions)",
      { capacity: of("capacity") },
      [0],
      "Capacity falls as other features crowd into its direction.",
    ),
  ];
}

function stepChart(key, name) {
  const strength = rowsOf("steps", key).map((x) => 100 * x.strength);
  const ends = run.steps.flatMap((step, place) => (step.startsWith("end") ? [place] : []));
  return strength.length > 0 && lineChart(
    `${name}-steps`,
    "strength (% of its greatest)",
    { strength },
    [0, 100],
    `With the models saved within the tasks, in order. Tasks end at ${ends.join(", ")}.`,
    "saved model",
  );
}

function fatesOfFeature(key, name) {
  const taskAddress = ({ task, site, after }) => address(["task", task], { site, after });
  const columns = [
    {
      title: "task",
      value: (x) => x.task,
      show: (x) => link(taskAddress(x), {}, `task ${x.task}`),
    },
    { title: "to checkpoint", value: (x) => x.after },
    numberColumn("blame", (x) => x.blame, ofTokens ? 4 : 2),
    { title: "fate", value: (x) => x.fate },
    { title: "information", value: (x) => x.information },
    numberColumn("strength ratio", (x) => x.strength),
    numberColumn("readout angle change (°)", (x) => x.readout_change, 0),
    numberColumn("fires on (%)", (x) => x.frequency, 1, 100),
  ];
  return [
    el("h2", {}, "In each account"),
    dataTable(`${name}-accounts`, columns, rowsOf("fates", key), { size: 8, sort: "-blame" }),
    note(
      `From the checkpoint that learned each task. Blame is in ${BLAME_UNIT}, over the task's training ${run.example}s. Information says whether the later checkpoint alone still predicts the feature: it is intact, hidden, weakened or lost.`,
    ),
  ];
}

function neighboursOf({ site, feature }) {
  const neighbours = rowsOf("neighbours", { site, feature });
  const row = ({ neighbour, cosine }) => {
    const other = { site, feature: neighbour };
    return concept(other, `cosine ${fixed(cosine)}`, topTiles(other, 5));
  };
  return neighbours.length > 0 && [
    el("h2", {}, "Nearest neighbours"),
    neighbours.map(row),
    note("The features whose directions, over all checkpoints, are most like its own."),
  ];
}

function controlsOf({ site, feature, stability }) {
  const history = rowsOf("history", { site, feature });
  const best = history.reduce((a, b) => (b.recoverability > a.recoverability ? b : a));
  const gains = rowsOf("specificity", { site, feature }).filter((x) =>
    x.accuracy_gain_firing != null
  );
  const gain = (value) => fixed(run.units.factor * value, run.units.factor > 1 ? 1 : 3);
  const control = (question, ...answer) => el("p", {}, el("b", {}, `${question} `), answer);
  return [
    el("h2", {}, "Controls"),
    control(
      "Does it recur?",
      stability == null
        ? "The dictionary is your own, so its stability is not measured."
        : `Dictionaries of two separate halves of the training ${run.example}s find it at a correlation of ${
          fixed(stability)
        }. Over ${run.stable} is stable.`,
    ),
    control(
      "Is it in one checkpoint alone?",
      best.recoverability == null
        ? worded("It does not vary on the test images, so that cannot be told.")
        : `Checkpoint ${best.checkpoint} predicts it best, at an R² of ${
          fixed(best.recoverability)
        }, against ${fixed(best.shuffled)} with its values shuffled among the ${run.example}s.`,
    ),
    control(
      "Is its effect its own?",
      gains.length === 0
        ? "That is tested only for each account's ten most blamed features."
        : gains.slice(0, 3).map((x) =>
          `On task ${x.task}, giving it its old direction back changes ${run.units.name}${
            ofTokens ? "" : " among the task's own classes"
          } by ${gain(x.accuracy_gain_firing)} ${run.units.unit} where it fires, and by ${
            gain(x.accuracy_gain_elsewhere)
          } elsewhere. `
        ),
    ),
  ];
}
