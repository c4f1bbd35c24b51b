// Episodes, newest first, and the search through what was said in them.

import { h, marked } from "../dom.js";
import { count, number } from "../format.js";
import { chip, choice, list, search, stepBox } from "../parts/list.js";
import { heldOut, outcome, SPLITS } from "../parts/marks.js";
import { link } from "../route.js";

export async function episodes() {
  const said = (row, { q }) => [
    heldOut(row),
    h("span.mono", marked(q ? row.excerpt : (row.failure ?? row.excerpt), q)),
  ];
  return [
    h("div.title", h("h1", "Episodes")),
    await list({
      source: "episodes",
      filters: [
        search("Search messages, tool calls, reports and failures"),
        choice("outcome", "Any outcome", ["passed", "not passed", "cut off", "failed", "running"]),
        choice("split", "Both splits", SPLITS),
        stepBox(),
        chip("task"),
      ],
      columns: [
        ["Episode", (row) => row.id, "id"],
        ["Step", (row) => count(row.step), "id"],
        ["Task or session", (row) => h("span.mono", row.task ?? row.session), "task"],
        ["Last reply, or what matched", said, "text"],
        ["Turns", (row) => count(row.turns), "figure"],
        ["Reward", (row) => number(row.reward), "figure"],
        ["Outcome", outcome, "outcome"],
      ],
      open: ({ id }, { q }) => link("episode", { id, q }),
      none: "There are no episodes. Sequences that were posted are under Groups.",
    }),
  ];
}
