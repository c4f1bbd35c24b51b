// Tasks by pass rate, each with its history.

import { h, marked } from "../dom.js";
import { count, percent } from "../format.js";
import { choice, list, search } from "../parts/list.js";
import { heldOut, SPLITS } from "../parts/marks.js";
import { ask, link } from "../route.js";

export async function tasks() {
  const { bands, periods } = await ask("census");
  const counted = Object.entries(bands).map(([band, n]) => [band, `${band} passed (${count(n)})`]);
  const ends = [periods[0], periods.at(-1)].map((step) => h("span", `step ${count(step)}`));
  return [
    h(
      "div.title",
      h("h1", "Tasks"),
      h(
        "span.note",
        Object.entries(bands)
          .map(([band, n]) => `${count(n)} ${band} passed`)
          .join(" · "),
      ),
    ),
    await list({
      source: "tasks",
      filters: [
        search("Search ids and prompts"),
        choice("passed", "Any pass rate", Object.fromEntries(counted)),
        choice("split", "Both splits", SPLITS),
        choice("sort", null, { hardest: "Hardest first", easiest: "Easiest first", id: "By id" }),
      ],
      columns: [
        ["Task", (task, { q }) => h("span.mono", marked(task.id, q)), "task"],
        ["Prompt", (task, { q }) => [heldOut(task), marked(task.prompt, q)], "text"],
        ["Episodes", (task) => count(task.scored), "figure"],
        ["Passed", (task) => h("b", percent(task.passed / task.scored)), "figure"],
        [h("span.ends", ends[0], "Over time", ends[1]), (task) => history(task, periods), "time"],
      ],
      open: (task) => link("groups", { task: task.id }),
      none: "No task has a complete group. Posted groups and a gateway's sessions belong to no task.",
    }),
  ];
}

function history(task, periods) {
  return h(
    "span.history",
    periods.map((step, period) => {
      if (!(period in task.history)) return h("i");
      const [passed, scored] = task.history[period];
      const title = `${passed} of ${scored} passed, from step ${count(step)}`;
      return h("i.tried", { title, role: "img", style: { "--share": passed / scored } });
    }),
  );
}
