// All features, to search, filter and sort.
import { numberColumn } from "./class_views.js";
import { el, note } from "./dom.js";
import { anyOf, filtered, matches } from "./filters.js";
import { counted } from "./format.js";
import { featureLink, featureName } from "./links.js";
import { laterOf, mainSite, ofTokens, rowsOf, run, spanOf, worded } from "./run.js";
import { dataTable } from "./tables.js";
import { NAMING, topTiles } from "./tiles.js";

export function featuresView(_, query) {
  const accounts = rowsOf("accounts").sort((a, b) => b.lost - a.lost);
  const tasks = [...new Set(run.pairs.map(({ task }) => task))];
  query.site ??= mainSite();
  query.task ??= String(accounts[0]?.task ?? tasks[0]);
  const fields = {
    q: { label: "Search", placeholder: `a ${ofTokens ? "token" : "class"}, or #12` },
    site: { label: "Site", options: run.sites.map(({ name }) => [name, name]) },
    task: { label: "Blame and fate in task", options: tasks.map((task) => [task, task]) },
    fate: {
      label: "Fate",
      options: anyOf(["kept", "faded", "misaligned", "overlapped", "deleted", "new"]),
    },
    course: { label: "Course", options: anyOf(["steady", "appears", "fades", "returns"]) },
    stable: { label: "Stability", options: [["", "any"], ["yes", "stable"], ["no", "not stable"]] },
  };
  return [el("h1", {}, "Features"), filtered("features", query, fields, featureTable)];
}

function featureTable({ q = "", site, task, fate, course, stable, sort }, keep) {
  const after = run.tasks.some((x) => String(x.task) === task) ? laterOf(Number(task)) : null;
  const fates = new Map(rowsOf("fates", { task, site, after }).map((x) => [x.feature, x]));
  const all = rowsOf("features", { site }).map((x) => ({ ...x, own: fates.get(x.feature) ?? {} }));
  const number = q.trim().match(/^#(\d+)$/)?.[1];
  const classesOf = ({ feature }) =>
    rowsOf("firing", { site, feature }).filter(({ share }) => share > 0.05).map((
      { label, token },
    ) => token ?? run.labels[label]);
  const isSought = (x) =>
    number
      ? x.feature === Number(number)
      : matches(`${x.feature} ${x.name}`, q) || matches(classesOf(x).join("\n"), q);
  const found = all.filter((x) =>
    (!fate || x.own.fate === fate) && (!course || x.course === course) &&
    (!stable || (x.stability > run.stable) === (stable === "yes")) && isSought(x)
  );
  const columns = [
    { title: "feature", value: featureName, show: featureLink },
    { title: worded("top images"), show: (x) => topTiles(x, 6, { captions: () => [] }) },
    numberColumn("blame", (x) => x.own.blame, ofTokens ? 4 : 2),
    { title: "fate", value: (x) => x.own.fate ?? null },
    numberColumn("strength ratio", (x) => x.own.strength),
    { title: "course", value: (x) => x.course },
    numberColumn("fires on (%)", (x) => x.frequency, 1, 100),
    numberColumn("stability", (x) => x.stability),
  ];
  return [
    note(
      `${found.length.toLocaleString("en")} of ${
        counted(all.length, "feature")
      }. Each is named by ${NAMING}. Blame, fate and the strength ratio are for task ${task}, ${
        spanOf(task, after)
      }; the rest is over the whole run.`,
    ),
    dataTable("features", columns, found, {
      size: 30,
      sort: sort ?? "-blame",
      sorted: (sort) => keep({ sort }),
    }),
  ];
}
