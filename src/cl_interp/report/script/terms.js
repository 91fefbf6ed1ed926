// Terms explain themselves where they stand: on hover, on focus and on a tap.
import { el } from "./dom.js";
import { reworded } from "./format.js";
import { glossary } from "./glossary.js";

const EXAMPLE = document.querySelector("main")?.dataset.example ?? "image";
const GLOSSARY = glossary(EXAMPLE);
const TERMS = new RegExp(
  `(?<![\\w-])(?:${GLOSSARY.map(({ pattern }) => `(${pattern})`).join("|")})(?![\\w/.-]\\w|\\w)`,
  "gi",
);
const PROSE = "p, figcaption, summary, .cause";

function entryOf(match) {
  return GLOSSARY[match.slice(1).findIndex(Boolean)];
}

function term(text, { meaning }) {
  return el("dfn", { tabindex: 0, "aria-description": reworded(meaning, EXAMPLE) }, text);
}

/** Replace each match in the prose under `root` by what `wrap` makes of it, if anything. */
export function markUp(root, pattern, wrap) {
  const texts = [];
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const parent = walker.currentNode.parentElement;
    if (parent.closest(PROSE) && !parent.closest("a, dfn, .given")) texts.push(walker.currentNode);
  }
  for (const text of texts) {
    const parts = [];
    let end = 0;
    for (const match of text.data.matchAll(pattern)) {
      const wrapped = wrap(match);
      if (!wrapped) continue;
      parts.push(text.data.slice(end, match.index), wrapped);
      end = match.index + match[0].length;
    }
    if (parts.length) text.replaceWith(...parts, text.data.slice(end));
  }
}

/** Each term, where it first stands under `root`. */
export function explainTerms(root) {
  const seen = new Set();
  markUp(root, TERMS, (match) => {
    const entry = entryOf(match);
    return !seen.has(entry) && seen.add(entry) && term(match[0], entry);
  });
}

/** A heading is a button that sorts, so its term stands beside it. */
export function explainHeading(cell) {
  const [match] = cell.textContent.matchAll(TERMS);
  if (match && !/^(feature|checkpoint)s?$/i.test(match[0])) cell.append(term("?", entryOf(match)));
  return cell;
}

export function showTip(text, box) {
  hideTip();
  const tip = el("div", { id: "definition", role: "tooltip" }, text);
  document.body.append(tip);
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = box.bottom + tip.offsetHeight + 6 < clientHeight;
  tip.style.left = `${Math.max(8, Math.min(box.left, clientWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${fitsBelow ? box.bottom + 6 : box.top - tip.offsetHeight - 6}px`;
}

export function hideTip() {
  document.getElementById("definition")?.remove();
}

function define({ target }) {
  if (target.localName !== "dfn") return;
  showTip(target.getAttribute("aria-description"), target.getBoundingClientRect());
}

export function listenForTerms() {
  for (const event of ["mouseover", "focusin", "click"]) document.addEventListener(event, define);
  for (const event of ["mouseout", "focusout"]) {
    document.addEventListener(event, ({ target }) => target.localName === "dfn" && hideTip());
  }
  document.addEventListener("keydown", ({ key }) => key === "Escape" && hideTip());
  document.addEventListener("scroll", () => {
    hideTip();
    define({ target: document.activeElement });
  });
}
