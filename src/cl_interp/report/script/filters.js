// A list whose filters are kept in its address.
import { el, present } from "./dom.js";
import { address } from "./links.js";

/**
 * `fields` has, by key, a `label` and either `options` as [value, text] or none for a search box.
 * `draw` makes the list from the query, and from a function that changes the query in place.
 */
export function filtered(view, query, fields, draw) {
  const results = el("div");
  const keep = (changes) => {
    Object.assign(query, changes);
    history.replaceState(null, "", location.href.split("#")[0] + address([view], query));
  };
  const redraw = () => results.replaceChildren(...present([draw(query, keep)]));
  const control = ([key, { label, options, placeholder }]) => {
    const input = ({ target }) => {
      keep({ [key]: target.value });
      redraw();
    };
    const option = ([value, text]) =>
      el("option", { value, selected: String(value) === query[key] && "" }, text);
    const field = options
      ? el("select", { name: key, input }, options.map(option))
      : el("input", { type: "search", name: key, value: query[key], placeholder, input });
    return el("label", {}, label, field);
  };
  const shown = Object.entries(fields).filter(([, { options }]) => options?.length !== 1);
  redraw();
  return [el("div", { class: "filters", role: "search" }, shown.map(control)), results];
}

export function matches(text, search = "") {
  return text.toLowerCase().includes(search.trim().toLowerCase());
}

export function anyOf(values) {
  return [["", "any"], ...values.map((value) => [value, value])];
}
