// The parts of the report's script that need no page. test_browser.py covers the rest.
import { deepStrictEqual as equal, ok } from "node:assert";
import { csv, fileStem, latex } from "../../src/cl_interp/report/script/files.js";
import { counted, fixed, percent } from "../../src/cl_interp/report/script/format.js";
import { glossary } from "../../src/cl_interp/report/script/glossary.js";
import { ticks } from "../../src/cl_interp/report/script/lines.js";

Deno.test("numbers are rounded as Python rounds them", () => {
  equal([0.625, 0.875, 0.004, null].map(percent), ["62%", "88%", "0.4%", "–"]);
  equal([-0.001, -1.5, null].map((x) => fixed(x)), ["0.00", "−1.50", "–"]);
  equal([counted(1, "class"), counted(2000, "class")], ["1 class", "2,000 classes"]);
});

Deno.test("text stays text in CSV, and numbers stay numbers", () => {
  equal(csv([["=1+1", -2, null, 'a,"b"', " @x"]]), `'=1+1,-2,,"a,""b""",' @x\n`);
});

Deno.test("text stays text in LaTeX", () => {
  const [, , heading, , row] = latex([["a_b", "%"], ["[\\input{x}", "−1"]], "lr").split("\n");
  equal(heading, "a\\_b & \\% \\\\");
  equal(row, "{[}\\textbackslash{}input\\{x\\} & $-$1 \\\\");
});

Deno.test("a file's name has no path in it", () => {
  equal(["../A b/c.exe", "猫"].map(fileStem), ["a-b-c-exe", "untitled"]);
});

Deno.test("an axis has a few round ticks that cover its range", () => {
  for (const [low, high] of [[0, 100], [0, 0], [-3.2, 0.4], [0, 0.0031], [-0.01, 1]]) {
    const found = ticks(low, high);
    const slack = 0.11 * (found[1] - found[0]);
    ok(found.length <= 7 && found[0] <= low + slack && found.at(-1) >= high - slack);
  }
});

Deno.test("no pattern of the glossary captures, since terms are told apart by group", () => {
  for (const { pattern } of glossary("token")) equal(new RegExp(`${pattern}|`).exec("").length, 1);
});
