// Building elements. A string always becomes a text node, so a user's text stays text.

export function el(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** Nested lists as one, without what was left out by a false condition. */
export function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

export function note(...children) {
  return el("p", { class: "note" }, children);
}
