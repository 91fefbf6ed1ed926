// Images as tiles that link to their views, and a feature as a row of them.
import { el } from "./dom.js";
import { fixed } from "./format.js";
import { address, featureLink, link } from "./links.js";
import { ofTokens, rowOf, rowsOf, run } from "./run.js";
import { alignedLine, changedTokens, firingTokens } from "./snippets.js";

const FATES = {
  kept: "still there",
  faded: "faded",
  misaligned: "still there, but read less",
  overlapped: "crowded by others",
  deleted: "gone",
  new: "taken up by later tasks",
};

export const NAMING = ofTokens
  ? "the tokens at which it fires and, after the arrow, those that it promotes"
  : "the classes that it fires on";
export const BLAME_UNIT = ofTokens ? "nats" : "logits";

/** `captions` makes the lines under it from the image's row; `heat` is a canvas to lay over it. */
export function tile(example, { captions, heat, kind = "" } = {}) {
  const { task, row } = example;
  const image = rowOf("images", { task, row });
  if (image.text) return textLine(example, image, captions);
  const name = run.labels[image.label];
  const picture = image.picture
    ? el("img", {
      src: `data:image/webp;base64,${image.picture}`,
      alt: `${name}, image ${image.id}`,
    })
    : `row ${image.id}`;
  const lines = captions?.(image) ?? [name];
  return link(
    address(["image", task, row]),
    { class: `tile ${kind}`, title: [...new Set([name, ...lines])].join(" · ") },
    el("span", { class: "picture" }, picture, heat),
    lines.map((line) => el("span", { class: "caption" }, line)),
  );
}

/** A text, or a token in its context: coloured by the example's feature, or else by its loss. */
function textLine({ task, row, site, feature }, image, captions) {
  let content = el("span", { class: "whole", title: image.text[0] }, image.text[0]);
  if (ofTokens) {
    const heat = feature != null && rowOf("examples", { site, feature, task, row })?.heat;
    const tokens = feature == null ? changedTokens(image) : firingTokens(image, heat);
    content = alignedLine(tokens, image.at);
  }
  const caption = (captions?.(image) ?? [run.labels[image.label]]).filter(Boolean).join(" ");
  return link(
    address(["image", task, row]),
    { class: "line given" },
    content,
    caption && el("span", { class: "caption" }, caption),
  );
}

export function tiles(children) {
  return el("div", { class: run.example === "image" ? "tiles" : "tiles lines" }, children);
}

/** Tiles that shrink to stay on one line with room for `count`. Texts take a line each, so a short
 * row of them has only the first few. */
export function tileRow(children, count) {
  if (run.example !== "image") return tiles(children.slice(0, count < 8 ? 3 : count));
  return el("div", { class: "tiles row", style: `--count: ${count}` }, children.slice(0, count));
}

/** An image above what the later checkpoint takes it for. */
export function forgottenTile(image) {
  const later = run.tasks.find(({ task }) => task === image.task).later - image.task;
  const captions = () => [run.labels[image.label], `→ ${run.labels[image.predicted[later]]}`];
  return tile(image, { captions, kind: "wrong" });
}

export function topTiles({ site, feature }, count, options) {
  const top = rowsOf("examples", { site, feature }).filter(({ band }) => band === 0);
  return tileRow(top.slice(0, count).map((example) => tile(example, options)), count);
}

/** One of an example's two heat maps: yellow where the feature is, and dark elsewhere. */
export function heatLayer(example, which) {
  const [height, width] = run.sites.find(({ name }) => name === example.site).grid;
  const levels = atob(example.heat).slice(which * height * width);
  const pixels = new ImageData(width, height);
  for (let cell = 0; cell < height * width; cell++) {
    const level = levels.charCodeAt(cell);
    pixels.data.set([level, 0.8 * level, 0, 170], 4 * cell);
  }
  const canvas = el("canvas", { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

export function fateWords(fate) {
  return FATES[fate];
}

export function trustWords({ stability }) {
  if (stability == null) return "stability not measured";
  return stability > run.stable ? "stable" : `not stable (${fixed(stability)})`;
}

export function concept(feature, words, row) {
  return el(
    "div",
    { class: "concept" },
    el("div", {}, featureLink(feature), el("p", { class: "soft" }, words)),
    row,
  );
}
