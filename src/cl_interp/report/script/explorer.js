// The report: it shows the view that the address names.
import { enliven } from "./blocks.js";
import { classesView, classView } from "./class_views.js";
import { el, present } from "./dom.js";
import { featuresView } from "./feature_list.js";
import { featureView } from "./feature_view.js";
import { imagesView, imageView } from "./image_views.js";
import { address, link, taskLink } from "./links.js";
import { dropPlots, plainText } from "./plots.js";
import { ofTokens, run } from "./run.js";
import { tasksView, taskView, template, WIDGETS } from "./task_views.js";
import { textView, tokenView } from "./token_views.js";
import { explainTerms, hideTip, listenForTerms, markUp, showTip } from "./terms.js";

const main = document.querySelector("main");
const overview = main.firstElementChild?.cloneNode(true);
const LISTS = { task: "tasks", class: "classes", feature: "features", image: "images" };

function analysesView([title]) {
  const all = [...document.querySelectorAll("template.analysis")];
  const chosen = title == null ? all[0] : all.find((x) => x.dataset.title === title);
  const tab = (x) =>
    link(
      address(["analyses", x.dataset.title]),
      { "aria-current": x === chosen && "page" },
      x.dataset.title,
    );
  return chosen &&
    [
      el("nav", { class: "tabs", "aria-label": "Analyses" }, all.map(tab)),
      chosen.content.cloneNode(true),
    ];
}

const VIEWS = new Map(Object.entries({
  overview: () => overview.cloneNode(true),
  tasks: tasksView,
  task: taskView,
  classes: classesView,
  class: classView,
  features: featuresView,
  feature: featureView,
  images: ofTokens ? textView : imagesView,
  image: ofTokens ? tokenView : imageView,
  analyses: analysesView,
  ...Object.fromEntries(
    ["timeline", "accuracy", "depth", "steps", "about"].map((x) => [x, () => template(x)]),
  ),
}));

function missingView() {
  return [
    el("h1", {}, "Not in this report"),
    el(
      "p",
      {},
      "The address names nothing that this report holds. ",
      link("#/overview", {}, "Go to the overview"),
      ".",
    ),
  ];
}

/** In a figure whose rows are features, each row names its feature and leads to it. */
function linkRows(plot, { layout: { meta } }) {
  if (!meta?.links) return;
  plot.on("plotly_click", ({ points }) => (location.hash = meta.links[points[0].pointIndex[0]]));
  plot.on("plotly_hover", ({ points, event: { clientX: left, clientY: y } }) => {
    showTip(plainText(meta.labels[points[0].pointIndex[0]]), { left, top: y - 16, bottom: y + 16 });
  });
  plot.on("plotly_unhover", hideTip);
  plot.closest("figure").querySelector("figcaption").append(
    " Click a row, or ",
    link(address(["features"], { sort: "course" }), {}, "list the features by their course"),
    ".",
  );
}

function parsed(hash) {
  const [path, search] = hash.replace(/^#\/?/, "").split("?");
  const decoded = (part) => new URLSearchParams(`part=${part}`).get("part");
  const [name, ...parts] = path.split("/").filter(Boolean).map(decoded);
  return [name ?? "overview", parts, Object.fromEntries(new URLSearchParams(search))];
}

function showView() {
  const [name, parts, query] = parsed(run.start ?? location.hash);
  hideTip();
  dropPlots(main);
  main.replaceChildren(...present([VIEWS.get(name)?.(parts, query)]));
  if (!main.childElementCount) main.append(...missingView());
  for (const place of main.querySelectorAll("[data-widget]")) {
    place.append(...present([WIDGETS[place.dataset.widget](JSON.parse(place.dataset.subject))]));
  }
  enliven(main, linkRows);
  const isTask = (number) =>
    !run.oneDataSet && run.tasks.some(({ task }) => task === Number(number));
  markUp(
    main,
    /\btask (\d+)\b/gi,
    ([text, number]) =>
      isTask(number) && !(name === "task" && number === parts[0]) &&
      Object.assign(taskLink(number), { textContent: text }),
  );
  explainTerms(main);
  for (const tab of document.querySelectorAll("header nav a")) {
    tab.ariaCurrent = tab.hash === `#/${LISTS[name] ?? name}` ? "page" : null;
  }
  const heading = main.querySelector("h1").textContent;
  document.title = name === "overview" ? run.title : `${heading} · ${run.title}`;
}

addEventListener("hashchange", () => {
  showView();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});

// Inside a notebook's frame, a link would resolve against the notebook's own address.
document.addEventListener("click", (event) => {
  const href = event.target.closest("a")?.getAttribute("href");
  if (location.protocol !== "about:" || !href?.startsWith("#")) return;
  event.preventDefault();
  location.hash = href;
});

listenForTerms();
showView();
