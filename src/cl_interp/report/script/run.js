// The run's data. Its tables come as columns, and rows are made as they are asked for.

import { reworded } from "./format.js";

export const run = JSON.parse(document.getElementById("data").textContent);
export const ofTokens = run.example === "token";
const indexes = new Map();

/** Our own words about images, for whatever this run's examples are. Never pass a user's text. */
export function worded(text) {
  return reworded(text, run.example);
}

function cellOf(column, place) {
  return column.words ? column.words[column.places[place]] : column[place];
}

/** The rows of a table that have these values, in the table's order. */
export function rowsOf(name, where = {}) {
  const table = run.tables[name];
  const keys = Object.keys(where);
  const id = [name, ...keys].join();
  if (!indexes.has(id)) indexes.set(id, indexBy(table, keys));
  const columns = Object.entries(table);
  return (indexes.get(id).get(Object.values(where).join("/")) ?? []).map((place) => {
    const row = {};
    for (const [key, column] of columns) row[key] = cellOf(column, place);
    return row;
  });
}

export function rowOf(name, where) {
  return rowsOf(name, where)[0];
}

function indexBy(table, keys) {
  const [first = []] = Object.values(table);
  const index = new Map();
  for (let place = 0; place < (first.places ?? first).length; place++) {
    const key = keys.map((name) => cellOf(table[name], place)).join("/");
    if (!index.has(key)) index.set(key, []);
    index.get(key).push(place);
  }
  return index;
}

export function laterOf(task) {
  return run.tasks.find((x) => x.task === task).later;
}

/** The checkpoints that a task is judged between, in words. */
export function spanOf(task, after = laterOf(task)) {
  return `from checkpoint ${task} to checkpoint ${after}`;
}

/** The site of the main account: the deepest. */
export function mainSite() {
  return (rowsOf("accounts").at(-1)?.site) ?? run.sites.at(-1)?.name;
}

export function isForgotten({ task, label, predicted }) {
  return predicted[0] === label && predicted[laterOf(task) - task] !== label;
}
