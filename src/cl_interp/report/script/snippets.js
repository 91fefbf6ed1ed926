// Text with its tokens coloured: by a feature's value, or by the change in their loss.
import { el } from "./dom.js";
import { fixed } from "./format.js";

const FULL_CHANGE = 5;

function token(text, style, title, next) {
  const attributes = { style, title, class: next && "next" };
  return el("span", attributes, text.replaceAll("\n", "↵"));
}

function byChange(change) {
  if (change == null) return [null, "not scored"];
  const colour = change > 0 ? "213 94 0" : "0 114 178";
  const depth = 0.6 * Math.min(Math.abs(change) / FULL_CHANGE, 1);
  return [`background: rgb(${colour} / ${depth})`, `change in loss: ${fixed(change)} nats`];
}

/** Each token on red if its loss rose, and on blue if it fell. The one `at` is underlined. */
export function changedTokens({ text, change, at }) {
  return text.map((piece, place) => token(piece, ...byChange(change[place]), place === at));
}

/** Each token on yellow as far as a feature fires there. With no `heat`, only the example's own. */
export function firingTokens({ text, at }, heat) {
  const levels = heat && atob(heat);
  const level = (place) => (levels ? levels.charCodeAt(place) / 255 : Number(place === at - 1));
  const style = (place) =>
    level(place) > 0 && `background: rgb(255 190 0 / ${0.85 * level(place)})`;
  return text.map((piece, place) => token(piece, style(place), null, place === at));
}

/** One line, aligned with those above and below it at the token that is predicted. */
export function alignedLine(tokens, at) {
  return [
    el("span", { class: "earlier" }, el("span", {}, tokens.slice(0, at))),
    el("span", { class: "later" }, tokens.slice(at)),
  ];
}

/** With its spaces and line breaks made visible, since they tell tokens apart. */
export function quoted(text) {
  return `“${text.replaceAll(" ", "␣").replaceAll("\n", "↵")}”`;
}
