// Every view's address, and links to it.
import { el } from "./dom.js";
import { rowOf, rowsOf, run } from "./run.js";

export function address(parts, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const search = given.length ? `?${new URLSearchParams(given)}` : "";
  return `#/${parts.map(encodeURIComponent).join("/")}${search}`;
}

/** A view that stands alone, as in a notebook, has nowhere to link to. */
export function link(href, attributes, ...children) {
  return run.partial
    ? el("span", attributes, children)
    : el("a", { ...attributes, href }, children);
}

/** A user's words, in which no term is looked for. */
export function given(text) {
  return el("span", { class: "given" }, text);
}

export function taskLink(task) {
  return link(address(["task", task]), {}, `task ${task}`);
}

export function className(task, label) {
  const name = run.labels[label];
  return run.scenario === "domain" && !run.oneDataSet ? `${name} (task ${task})` : name;
}

export function classLink({ task, label }) {
  return link(address(["class", task, label]), { class: "given" }, className(task, label));
}

/** The class behind a prediction for an image of `task`. */
export function predictedLink(task, label) {
  const found = rowOf("classes", { task, label }) ?? rowsOf("classes", { label })[0];
  return link(address(["class", found.task, label]), { class: "given" }, run.labels[label]);
}

export function featureName({ site, feature }) {
  return `#${feature} ${rowOf("features", { site, feature })?.name ?? ""}`;
}

export function featureLink({ site, feature }) {
  const name = featureName({ site, feature });
  return link(address(["feature", site, feature]), { class: "name given", title: name }, name);
}

/** Links to the views before and after this one. */
export function stepLinks(items, place, addressOf) {
  const step = (offset, rel, text) =>
    items[place + offset] && link(addressOf(items[place + offset]), { rel }, text);
  return !run.partial &&
    el(
      "nav",
      { class: "steps", "aria-label": "Neighbours" },
      step(-1, "prev", "← previous"),
      step(1, "next", "next →"),
    );
}
