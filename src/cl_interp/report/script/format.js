// Numbers as the report writes them. A missing one is a dash.

// Halves go to the even digit, as in the sentences that Python writes.
const FORMATS = [0, 1, 2, 3, 4].map((digits) =>
  new Intl.NumberFormat("en", {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
    roundingMode: "halfEven",
    signDisplay: "negative",
    useGrouping: false,
  })
);

export function fixed(value, digits = 2) {
  if (value == null || Number.isNaN(value)) return "–";
  return FORMATS[digits].format(value).replace("-", "−");
}

export function percent(share) {
  if (share == null) return "–";
  return `${fixed(100 * share, share > 0 && share < 0.0095 ? 1 : 0)}%`;
}

export function counted(count, noun) {
  const ending = noun.endsWith("s") ? "es" : "s";
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : ending}`;
}

/** Words about images, as words about another kind of `example`. */
export function reworded(text, example) {
  if (example === "image") return text;
  const capital = example[0].toUpperCase() + example.slice(1);
  return text.replace(/\b([Aa])n image/g, "$1 image").replace(/image|picture/g, example)
    .replaceAll("Image", capital);
}
