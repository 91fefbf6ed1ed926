// The list of images, and one image.
import { el, note } from "./dom.js";
import { filtered, matches } from "./filters.js";
import { counted, fixed } from "./format.js";
import { lineChart } from "./lines.js";
import {
  address,
  classLink,
  featureLink,
  featureName,
  link,
  predictedLink,
  stepLinks,
  taskLink,
} from "./links.js";
import { isForgotten, laterOf, ofTokens, rowsOf, run, spanOf, worded } from "./run.js";
import { dataTable } from "./tables.js";
import { forgottenTile, tile, tiles, topTiles } from "./tiles.js";

const TILES_AT_ONCE = 91;

function marginFall({ task, margin }) {
  return margin[0] - margin[laterOf(task) - task];
}

function isRightLater({ task, label, predicted }) {
  return predicted[laterOf(task) - task] === label;
}

/** A task's or a class's forgotten images, the worst first. */
export function forgottenImages(where, most) {
  const total = rowsOf("classes", where).reduce((sum, { forgotten }) => sum + forgotten, 0);
  const images = rowsOf("images", where).filter(isForgotten);
  const worst = images.sort((a, b) => marginFall(b) - marginFall(a)).slice(0, most);
  const query = { task: where.task, q: run.labels[where.label], outcome: "forgotten" };
  return total > 0 && [
    el("h2", {}, worded("Forgotten images")),
    tiles(worst.map(forgottenTile)),
    note(
      `${counted(total, `test ${run.example}`)} went from right to wrong, ${
        spanOf(where.task)
      }. Those whose margin fell most come first, each with what it is now taken for. `,
      images.length > most && link(address(["images"], query), {}, "See more"),
    ),
  ];
}

export function imagesView(_, query) {
  const outcomes = {
    "forgotten": isForgotten,
    "right": isRightLater,
    "wrong at both checkpoints": (x) => !isRightLater(x) && !isForgotten(x),
  };
  const fields = {
    q: { label: "Class" },
    task: {
      label: "Task",
      options: run.tasks.length > 1
        ? [["", "any"], ...run.tasks.map(({ task }) => [task, task])]
        : [[]],
    },
    outcome: {
      label: "Outcome",
      options: [["", "any"], ...Object.keys(outcomes).map((x) => [x, x])],
    },
  };
  const all = rowsOf("images").sort((a, b) => marginFall(b) - marginFall(a));
  const draw = ({ q, task, outcome }) => {
    const found = all.filter((x) =>
      matches(run.labels[x.label], q) && (!task || x.task === Number(task)) &&
      (outcomes[outcome]?.(x) ?? true)
    );
    const grid = tiles([]);
    const more = el("button", { type: "button", click: () => showMore() }, "Show more");
    const showMore = () => {
      const next = found.slice(grid.childElementCount, grid.childElementCount + TILES_AT_ONCE);
      grid.append(...next.map((x) => (isRightLater(x) ? tile(x) : forgottenTile(x))));
      more.hidden = grid.childElementCount === found.length;
    };
    showMore();
    return [
      grid,
      el(
        "div",
        { class: "tools" },
        el("span", { class: "count" }, counted(found.length, run.example)),
        more,
      ),
    ];
  };
  const total = run.tasks.reduce((sum, { images }) => sum + images, 0);
  const held = all.length < total ? `${all.length.toLocaleString("en")} of the` : "all";
  return [
    el("h1", {}, worded("Images")),
    el(
      "p",
      {},
      `The report holds ${held} ${
        counted(total, `test ${run.example}`)
      }. Those whose margin fell most come first; an arrow shows what a wrong one is taken for.`,
    ),
    filtered("images", query, fields, draw),
  ];
}

export function imageView(parts) {
  const [task, row] = parts.map(Number);
  const [image] = rowsOf("images", { task, row });
  if (!image) return null;
  const siblings = rowsOf("images", { task, label: image.label });
  const margin = [...Array(task).fill(null), ...image.margin];
  const name = `image-${task}-${row}`;
  const answers = image.predicted.map((label, step) => ({ checkpoint: task + step, label }));
  const columns = [
    { title: "checkpoint", value: (x) => x.checkpoint },
    { title: "when", value: (x) => run.checkpoints[x.checkpoint] },
    {
      title: "answer",
      value: (x) => run.labels[x.label],
      show: (x) => predictedLink(task, x.label),
    },
    { title: "outcome", value: (x) => (x.label === image.label ? "right" : "wrong") },
  ];
  return [
    stepLinks(
      siblings,
      siblings.findIndex((x) => x.row === row),
      (x) => address(["image", task, x.row]),
    ),
    el("h1", {}, `${worded("Image")} ${image.id}: ${run.labels[image.label]}`),
    el(
      "div",
      { class: "beside" },
      image.text && el("div", { class: "passage given" }, image.text[0]),
      image.picture && tile(image, { captions: () => [], kind: "large" }),
      el(
        "div",
        {},
        el("p", { class: "finding" }, imageFinding(image)),
        note(
          `It has the id ${image.id} in the data, and is row ${row} of its task's test ${run.example}s.`,
        ),
      ),
      el(
        "div",
        {},
        lineChart(
          name,
          "margin (logits)",
          { margin },
          [0],
          "Its margin at each checkpoint. Below zero the answer is wrong.",
        ),
      ),
    ),
    imageFeatures(image, name),
    el("h2", {}, "Each checkpoint's answer"),
    dataTable(`${name}-answers`, columns, answers),
  ];
}

function imageFinding(image) {
  const { task, label, predicted } = image;
  const answer = (checkpoint) => {
    const own = predicted[checkpoint - task];
    return own === label
      ? `Checkpoint ${checkpoint} gets it right. `
      : [`Checkpoint ${checkpoint} takes it for `, predictedLink(task, own), ". "];
  };
  return [
    isForgotten(image) && el("b", {}, "Forgotten. "),
    "Its class is ",
    classLink(image),
    run.oneDataSet || run.scenario === "domain" ? ". " : [", of ", taskLink(task), ". "],
    [...new Set([task, laterOf(task)])].map(answer),
  ];
}

export function imageFeatures({ task, row }, name) {
  const features = rowsOf("image_features", { task, row });
  const compared = laterOf(task) > task;
  const columns = [
    { title: "feature", value: featureName, show: featureLink },
    { title: worded("its top images"), show: (x) => topTiles(x, 6, { captions: () => [] }) },
    run.sites.length > 1 && { title: "site", value: (x) => x.site },
    { title: "value", value: (x) => x.value, text: (x) => fixed(x.value) },
    compared && { title: "blame", value: (x) => x.blame, text: (x) => fixed(x.blame) },
  ].filter(Boolean);
  return [
    el("h2", {}, "Its features"),
    features.length === 0 ? el("p", {}, worded("No listed feature fires on this image.")) : [
      dataTable(`${name}-features`, columns, features, {
        size: 12,
        sort: compared ? "-blame" : "-value",
      }),
      note(
        worded(
          "Its largest features. A value of 1 is a feature's root mean square over all images.",
        ),
        compared &&
          ` Blame is the fall in what the feature adds to this ${run.example}'s ${
            ofTokens ? "log-likelihood" : "margin, in logits"
          }, ${spanOf(task)}.`,
      ),
    ],
  ];
}
