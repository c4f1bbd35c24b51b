// Shows the view that the address names, and keeps it up with a live run.

import { fill, h, plain } from "./dom.js";
import { listen } from "./keys.js";
import { ask, current, link, remember } from "./route.js";
import { episode } from "./views/episode.js";
import { episodes } from "./views/episodes.js";
import { group } from "./views/group.js";
import { groups } from "./views/groups.js";
import { overview } from "./views/overview.js";
import { tasks } from "./views/tasks.js";

const VIEWS = new Map(Object.entries({ overview, tasks, groups, group, episodes, episode }));
const PULSE_MS = 2000;

const [main, picker, pulse, refresh, theme] = ["main", "#run", "#pulse", "#refresh", "#theme"].map(
  (selector) => document.querySelector(selector),
);
let runs = [];
let latest; // The newest request. An older one's answer is dropped.

/** `again` draws the same view anew, and leaves the reader where they are. */
async function show(again = false) {
  const ticket = (latest = Symbol());
  main.ariaBusy = !again;
  let content;
  try {
    if (!runs.length) await poll();
    if (!current().query.run) remember({ run: runs[0].name });
    const { view, query } = current();
    if (!again) frame(view, query);
    if (!VIEWS.has(view)) throw new Error(`There is no view called ${view}.`);
    content = await VIEWS.get(view)(query, runs);
  } catch (error) {
    content = h("p.card.problem", { role: "alert" }, error.message);
  }
  if (ticket !== latest) return;
  const { id } = document.activeElement;
  const folds = [...main.querySelectorAll("details[id]")];
  fill(main, content);
  if (again)
    folds.forEach((old) => document.getElementById(old.id)?.toggleAttribute("open", old.open));
  else scrollTo(0, 0);
  ((id && document.getElementById(id)) || main).focus({ preventScroll: true });
  refresh.hidden = true;
  main.ariaBusy = false;
}

function frame(view, query) {
  document.title = plain(`${view} ${query.id ?? ""} · ${query.run} · treadle`);
  fill(
    picker,
    runs.map(({ name }) => h("option", { value: name, selected: name === query.run }, name)),
  );
  picker.disabled = runs.length === 1 && runs[0].name === query.run;
  for (const tab of document.querySelectorAll("[data-view]")) {
    tab.href = link(tab.dataset.view);
    tab.ariaCurrent = [view, `${view}s`].includes(tab.dataset.view) ? "page" : null;
  }
  showPulse();
}

/** Returns the names of the runs that have changed. */
async function poll() {
  const before = runs.map((run) => JSON.stringify(run));
  runs = await ask("runs");
  return runs.filter((run) => !before.includes(JSON.stringify(run))).map((run) => run.name);
}

function isLive(name) {
  return runs.find((run) => run.name === name)?.live;
}

function showPulse(state = isLive(current().query.run) ? "live" : "") {
  pulse.className = state;
  if (pulse.textContent !== state) fill(pulse, state);
}

async function follow() {
  try {
    const news = document.hidden ? [] : await poll();
    const { view, query } = current();
    showPulse();
    // Rows that moved under the eye would be hard to read, so only the overview moves by itself.
    const waits =
      view !== "overview" || main.ariaBusy === "true" || main.querySelector("select:is(:open)");
    if (waits) refresh.hidden &&= !news.includes(query.run);
    else if (news.length) await show(true);
  } catch {
    showPulse("offline");
  }
  setTimeout(follow, PULSE_MS);
}

function paint(scheme) {
  document.documentElement.style.colorScheme = scheme ?? "";
}

theme.onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.theme ?? system) === "dark" ? "light" : "dark";
  if (next === system) delete localStorage.theme;
  else localStorage.theme = next;
  paint(localStorage.theme);
};
picker.onchange = () => {
  const tab = document.querySelector("[aria-current][data-view]");
  location.hash = link(tab?.dataset.view ?? "overview", { run: picker.value });
};
refresh.onclick = () => show(true);
addEventListener("hashchange", () => show());
paint(localStorage.theme);
listen();
await show();
setTimeout(follow, PULSE_MS);
