// How the run is going: what is wrong, its curves, its time, and its ledger.

import { fill, h } from "../dom.js";
import { count, number, percent } from "../format.js";
import { chart } from "../parts/chart.js";
import { badge, card } from "../parts/marks.js";
import { ask, changed, link, remember } from "../route.js";
import { mean, smooth } from "../stats.js";
import { episodeLedger, groupLedger, stepSeconds, timeSpent } from "./accounts.js";

const COLOURS = 6;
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
  const colour = (name) => `var(--run-${runs.findIndex((run) => run.name === name) % COLOURS})`;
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

function curves(shown, query) {
  const { axis } = shown[0].curves;
  const span = Math.max(1, ...shown.map((run) => run.curves.length));
  const series = (of) =>
    shown.map((run) => ({ name: run.name, colour: run.colour, points: of(run) }));
  const plot = (title, metric, options) =>
    chart(
      title,
      series((run) => smooth(points(run, metric))),
      { axis, span, ...options },
    );
  // A step learns from episodes of the weights before it.
  const open =
    axis === "step" &&
    (({ name }, x) => link("groups", { run: name, split: "train", step: x - 1 }));
  const reward = plot("Reward", (m) => m.reward, { range: [0], open });
  const rates = ({ evals }) =>
    evals.map((e) => ({ x: e.step, y: e.pass_rate, low: e.interval[0], high: e.interval[1] }));
  const heldOut = chart("Held-out pass rate", series(rates), {
    axis: "step",
    span: axis === "step" ? span : 1,
    range: [0, 1],
    format: percent,
    open: ({ name }, step) => link("groups", { run: name, split: "eval", step }),
    empty: "No evaluation yet.",
  });
  const own = axis === "step" || shown[0].evals.length > 0;
  return [
    h(
      "div.row.large",
      card("Reward", `by ${axis}, with a running mean and its 95% interval`, reward),
      own
        ? card("Held-out pass rate", "by step, with 95% intervals", heldOut)
        : card(
            "Pass rate",
            `by ${axis}`,
            plot("Pass rate", (m) => m.pass_rate, { range: [0, 1], format: percent }),
          ),
    ),
    axis === "step" &&
      h(
        "div.row.small",
        card(
          "Loss",
          null,
          plot("Loss", (m) => m.loss),
        ),
        card(
          "Entropy",
          "nats a token",
          plot("Entropy", (m) => m.entropy, { range: [0] }),
        ),
        card(
          "Throughput",
          "sampled tokens a second",
          plot("Throughput", throughput, { range: [0] }),
        ),
        anyMetric(shown[0], query.metric ?? "logprob_gap", plot),
      ),
  ];
}

function anyMetric(run, chosen, plot) {
  const names = [...new Set(Object.values(run.curves.points).flatMap(Object.keys))].sort();
  const holder = h("div");
  const draw = (name) =>
    fill(
      holder,
      plot("Chosen metric", (m) => m[name]),
    );
  const onchange = ({ target }) => {
    remember({ metric: target.value });
    draw(target.value);
  };
  const options = names.map((name) =>
    h("option", { value: name, selected: name === chosen }, name),
  );
  const picker = h("select", { id: "metric", "aria-label": "Metric", onchange }, options);
  return card(picker, null, draw(picker.value));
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

function throughput(metrics) {
  return (metrics["episode/sampled_tokens"] * metrics.episodes) / stepSeconds(metrics);
}

function points(run, metric) {
  const all = Object.entries(run.curves.points).map(([x, metrics]) => ({
    x: Number(x),
    y: metric(metrics),
  }));
  return all.filter(({ y }) => Number.isFinite(y));
}
