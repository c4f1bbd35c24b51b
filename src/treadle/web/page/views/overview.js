// How the run is going: what is wrong, its curves, its time, and its ledger.

import { h } from "../dom.js";
import { count, number, percent } from "../format.js";
import { badge } from "../parts/marks.js";
import { ask, changed, link } from "../route.js";
import { mean } from "../stats.js";
import { episodeLedger, groupLedger, timeSpent } from "./accounts.js";
import { curves, points } from "./curves.js";

const PALETTE = 6;
// Where to look for each kind of finding.
const EVIDENCE = {
  failures: ["episodes", { outcome: "failed" }],
  "tool calls": ["episodes", { outcome: "not passed" }],
  "cut off": ["episodes", { outcome: "cut off" }],
  "no variance": ["groups", { scores: "equal", split: "train" }],
  entropy: ["groups", { split: "train" }],
  overfitting: ["episodes", { outcome: "passed", split: "train" }],
};

export async function overview(query, runs) {
  const hidden = (query.hide ?? "").split("\n");
  const colour = (name) => hue(runs.findIndex((run) => run.name === name));
  const load = async (name) => ({
    name,
    colour: colour(name),
    ...(await ask("overview", { run: name })),
  });
  const others = runs
    .map(({ name }) => name)
    .filter((name) => name !== query.run && !hidden.includes(name));
  // Another run that cannot be read should not take this one's page with it.
  const [run, ...rest] = await Promise.all([
    load(query.run),
    ...others.map((name) => load(name).catch(() => null)),
  ]);
  const shown = [
    run,
    ...rest.filter((other) => other?.curves.axis === run.curves.axis && run.curves.length),
  ];
  const { live } = runs.find(({ name }) => name === run.name);
  return [
    h(
      "div.title",
      h("h1", run.settings.model ?? run.name),
      run.finished ? badge("finished", "good") : live ? badge("running", "busy") : badge("stopped"),
      run.outside && badge("outside trainer"),
      runs.length > 1 &&
        h(
          "div.runs",
          runs.map(({ name }) => toggle(name, colour(name), shown, hidden)),
        ),
    ),
    run.findings.map(finding),
    tiles(run),
    curves(shown, query),
    h("div.row", timeSpent(run), episodeLedger(run), groupLedger(run)),
    settings(shown),
  ];
}

/** Past the palette, each is a golden angle from the last. */
function hue(n) {
  return n < PALETTE ? `var(--run-${n})` : `oklch(0.66 0.13 ${100 + (n - PALETTE) * 137.5})`;
}

function toggle(name, colour, shown, hidden) {
  const on = shown.some((run) => run.name === name);
  const hide = on ? [...hidden, name] : hidden.filter((other) => other !== name);
  const unlike = !on && !hidden.includes(name);
  const href =
    name !== shown[0].name && !unlike && changed({ hide: hide.filter(Boolean).join("\n") });
  const title = unlike
    ? "It has no curves on the same axis"
    : href && `${on ? "Hide" : "Overlay"} this run`;
  return h(
    `a.button.${on ? "on" : "off"}`,
    { href, title },
    h("i.key", { style: { color: colour } }),
    name,
  );
}

function finding({ kind, problem, advice }) {
  const evidence =
    EVIDENCE[kind] &&
    h("a", { href: link(...EVIDENCE[kind]), "data-stop": true }, `See the ${EVIDENCE[kind][0]}`);
  const words = advice.split("`").map((piece, n) => (n % 2 ? h("code", piece) : piece));
  return h("section.card.finding", h("h2", problem), h("p", words, " ", evidence));
}

function tiles(run) {
  const { axis, length } = run.curves;
  const [first, last] = [run.evals[0], run.evals.at(-1)];
  const recent = (metric) =>
    mean(
      points(run, metric)
        .slice(-5)
        .map(({ y }) => y),
    );
  const planned = axis === "step" && run.settings["train.steps"];
  const tile = (name, value, note) =>
    h("div.card.tile", h("h2", name), h("b", value), h("span.note", note));
  return h(
    "div.row.tiles",
    last &&
      tile(
        "Held-out pass rate",
        percent(last.pass_rate),
        first === last
          ? `at step ${last.step}`
          : `from ${percent(first.pass_rate)} at step ${first.step}`,
      ),
    tile(
      "Recent reward",
      number(recent((m) => m.reward)),
      `${percent(recent((m) => m.pass_rate))} pass`,
    ),
    tile(
      `${axis[0].toUpperCase()}${axis.slice(1)}s`,
      count(length),
      planned ? `of ${count(Number(planned))}` : "so far",
    ),
    axis !== "session" &&
      Object.keys(run.episodes).length > 0 &&
      tile(
        "Scored episodes",
        count(run.episodes.scored ?? 0),
        `${count(run.episodes.failed ?? 0)} failed`,
      ),
    tile(
      "Diagnosis",
      run.findings.length ? count(run.findings.length) : "Clear",
      run.findings.length ? "to look into" : "no known fault",
    ),
  );
}

function settings(shown) {
  const all = [...new Set(shown.flatMap((run) => Object.keys(run.settings)))];
  const differs = (key) => shown.some((run) => run.settings[key] !== shown[0].settings[key]);
  const keys = shown.length > 1 ? all.filter(differs) : all;
  if (!keys.length) return null;
  const head =
    shown.length > 1 &&
    h(
      "tr",
      h("th"),
      shown.map(({ name, colour }) => h("th", h("i.key", { style: { color: colour } }), name)),
    );
  const row = (key) =>
    h(
      "tr",
      h("th", key),
      shown.map((run) => h("td", run.settings[key] ?? "unset")),
    );
  const title = h("summary", shown.length > 1 ? "Settings that differ" : "Settings");
  return h(
    "details.card.settings",
    { id: "settings", open: shown.length > 1 },
    title,
    h("table", head, keys.map(row)),
  );
}
