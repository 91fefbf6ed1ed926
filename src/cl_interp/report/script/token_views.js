// A language model's views: passages, kinds of token, one token, and the tokens of a feature.
import { numberColumn } from "./class_views.js";
import { el, note } from "./dom.js";
import { filtered, matches } from "./filters.js";
import { counted, fixed } from "./format.js";
import { imageFeatures } from "./image_views.js";
import { address, given, link } from "./links.js";
import { laterOf, rowOf, rowsOf, run, spanOf } from "./run.js";
import { changedTokens, quoted } from "./snippets.js";
import { dataTable } from "./tables.js";
import { tile, tiles } from "./tiles.js";

const COLOURS = "Red tokens became less likely, and blue ones more. Point at one for its change.";
const TOKEN_COLUMN = { title: "token", value: (x) => x.token, show: (x) => given(quoted(x.token)) };

function rise({ change, at }) {
  return change[at];
}

function passage(own) {
  const { document, tokens, before, after } = own;
  return el(
    "figure",
    {},
    el("div", { class: "passage given" }, changedTokens(own)),
    note(
      `Row ${document} of the data. Over ${counted(tokens, "token")}, the loss went from ${
        fixed(before)
      } to ${fixed(after)} nats.`,
    ),
  );
}

export function forgottenPassages({ task }, most) {
  const passages = rowsOf("passages", { task });
  return passages.length > 0 && [
    el("h2", {}, "Passages whose loss rose most"),
    note(
      `Of all the test text, ${spanOf(task)}. ${COLOURS} `,
      passages.length > most && link(address(["images"], { task }), {}, "See more"),
    ),
    passages.slice(0, most).map(passage),
  ];
}

export function lostTokens({ task }, size, search = "") {
  const rows = rowsOf("lost_tokens", { task }).filter(({ token }) => matches(token, search));
  const columns = [
    TOKEN_COLUMN,
    { title: "times", value: (x) => x.count },
    numberColumn("loss before", (x) => x.before),
    numberColumn("after", (x) => x.after),
    numberColumn("rise", (x) => x.after - x.before),
    numberColumn("part of the whole rise", (x) => x.part, 4),
  ];
  return [
    el("h2", {}, "Tokens that cost most"),
    dataTable(`task-${task}-tokens`, columns, rows, { size, sort: "-part of the whole rise" }),
    note(`Each token's mean loss in nats, over all the test text, ${spanOf(task)}.`),
  ];
}

export function textView(_, query) {
  const tasks = [...new Set(run.pairs.map(({ task }) => task))];
  query.task ??= String(tasks[0]);
  const fields = {
    task: { label: "Task", options: tasks.map((task) => [task, task]) },
    q: { label: "Token" },
  };
  const draw = ({ task: number, q }) => {
    const task = Number(number);
    const worst = rowsOf("images", { task }).filter((x) => matches(x.text[x.at], q))
      .sort((a, b) => rise(b) - rise(a)).slice(0, 15);
    return tasks.includes(task) && [
      lostTokens({ task }, 10, q),
      el("h2", {}, "Single tokens whose loss rose most"),
      tiles(worst.map((x) => tile({ task, row: x.row }, { captions: () => [fixed(rise(x), 1)] }))),
      note("Of those whose features were studied. Each is underlined, and leads to its features."),
      forgottenPassages({ task }, Infinity),
    ];
  };
  return [el("h1", {}, "Text"), filtered("images", query, fields, draw)];
}

export function tokenView(parts) {
  const [task, row] = parts.map(Number);
  const own = rowOf("images", { task, row });
  if (!own) return null;
  const name = `token-${task}-${row}`;
  const steps = own.loss.map((loss, step) => ({ step, loss, token: own.expected[step] }));
  const columns = [
    { title: "checkpoint", value: ({ step }) => run.checkpoints[task + step] },
    numberColumn("loss (nats)", (x) => x.loss),
    { ...TOKEN_COLUMN, title: "likeliest token" },
  ];
  const later = own.loss[laterOf(task) - task];
  return [
    el("h1", {}, `Token ${quoted(own.text[own.at])}, in row ${own.id} of the data`),
    laterOf(task) > task &&
    el(
      "p",
      { class: "finding" },
      `Its loss went from ${fixed(own.loss[0])} to ${fixed(later)} nats, ${spanOf(task)}.`,
    ),
    el("div", { class: "passage given" }, changedTokens(own)),
    note(`${COLOURS} Its features are those at the token before it, from which it is predicted.`),
    imageFeatures(own, name),
    el("h2", {}, "Each checkpoint's prediction"),
    dataTable(`${name}-answers`, columns, steps),
  ];
}

export function tokensOfFeature(key, name) {
  const promoted = [
    TOKEN_COLUMN,
    numberColumn("at first", (x) => x.before),
    numberColumn("at the end", (x) => x.after),
  ];
  const firing = [TOKEN_COLUMN, numberColumn("share (%)", (x) => x.share, 0, 100)];
  const rows = rowsOf("support", key);
  return [
    rows.length > 0 && [
      el("h2", {}, "Tokens that it promotes"),
      dataTable(`${name}-promoted`, promoted, rows, { sort: "-at first" }),
      note("What a value of 1 adds to the next token's logit, above the mean over all tokens."),
    ],
    el("h2", {}, "Tokens at which it fires"),
    dataTable(`${name}-firing`, firing, rowsOf("firing", key)),
    note("Each token's share of its total value."),
  ];
}
