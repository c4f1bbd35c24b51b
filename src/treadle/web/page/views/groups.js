// Groups, newest first.

import { h } from "../dom.js";
import { count, number } from "../format.js";
import { chip, choice, list, stepBox } from "../parts/list.js";
import { fate, heldOut, SPLITS, squares } from "../parts/marks.js";
import { link } from "../route.js";
import { mean } from "../stats.js";

export async function groups({ task }) {
  return [
    h(
      "div.title",
      h("h1", "Groups"),
      task && h("a", { href: link("episodes", { task }) }, "This task's episodes"),
    ),
    await list({
      source: "groups",
      filters: [
        choice("state", "Any state", [
          "open",
          "ready",
          "trained",
          "handed",
          "skipped",
          "evaluated",
        ]),
        choice("scores", "Any scores", { mixed: "scores differ", equal: "scores all equal" }),
        choice("split", "Both splits", SPLITS),
        stepBox(),
        chip("task"),
        chip("reason"),
      ],
      columns: [
        ["Group", (group) => group.id, "id"],
        ["Step", (group) => count(group.step), "id"],
        ["Task", (group) => h("span.mono", group.task ?? "posted"), "task"],
        ["Prompt", (group) => [heldOut(group), group.prompt], "text"],
        ["Scores", (group) => squares(group), "scores"],
        ["Mean", (group) => number(mean(group.scores)), "figure"],
        ["State", fate, "fate"],
      ],
      open: ({ id }) => link("group", { id }),
      none: "There are no groups. A gateway's sessions are under Episodes.",
    }),
  ];
}
