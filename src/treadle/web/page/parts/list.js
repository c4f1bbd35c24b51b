// A table with filters, which loads a page at a time. The filters live in the address.

import { fill, h } from "../dom.js";
import { count, plural } from "../format.js";
import { ask, changed, current, remember } from "../route.js";

const SCREENFUL = 25;
const TYPING_MS = 200;

/**
 * `source` names the rows and where to ask for them. A column is `[title, cell, class]`, and
 * `open(row)` is where a row leads. Resolves when the first page is in.
 */
export async function list({ source, filters, columns, open, none }) {
  const body = h("tbody");
  const footer = h("div.footer", { role: "status" });
  const bar = h("div.filters", { role: "search" }, filters);
  let typing;
  let latest; // The newest search. An older one's pages are dropped.

  function line(row) {
    const cells = columns.map(([, cell, kind = ""]) => h(`td.${kind}`, cell(row, current().query)));
    const href = open(row, current().query);
    cells[0].append(h("a.whole", { href, "data-stop": true, "aria-label": `Open ${row.id}` }));
    return h("tr", cells);
  }

  // The server looks only so long for each page, so a rare match takes several.
  async function load(ticket, cursor, before = 0, wanted = body.rows.length + SCREENFUL) {
    const page = await ask(source, { ...current().query, cursor });
    if (ticket !== latest) return;
    if (cursor === undefined) fill(body);
    body.append(...page.rows.map(line));
    const [searched, found] = [before + page.searched, body.rows.length];
    const more = (goal) => body.isConnected && load(ticket, page.next, searched, goal).catch(fail);
    const searching = page.next !== null && found < wanted;
    footer.ariaBusy = searching;
    if (searching) {
      fill(footer, `Searching: ${count(found)} found among the first ${count(searched)}…`);
      setTimeout(more, 0, wanted);
    } else if (page.next !== null) {
      fill(footer, h("button", { onclick: () => more(), "data-stop": true }, "Show more"));
    } else {
      const filtered = Object.keys(current().query).some((name) => !["run", "sort"].includes(name));
      fill(
        footer,
        found ? plural(found, source.slice(0, -1)) : filtered ? "Nothing matches." : none,
      );
    }
  }

  function fail(error) {
    footer.ariaBusy = false;
    fill(footer, error.message);
  }

  bar.oninput = ({ target }) => {
    remember({ [target.name]: target.value });
    clearTimeout(typing);
    latest = Symbol();
    footer.ariaBusy = true;
    const start = () => load(latest, undefined, 0, SCREENFUL).catch(fail);
    typing = setTimeout(start, target.matches("input") ? TYPING_MS : 0);
  };
  await load((latest = Symbol()));
  const head = h(
    "tr",
    columns.map(([title, , kind = ""]) => h(`th.${kind}`, title)),
  );
  return [bar, h("div.card.flush", h(`table.list.${source}`, h("thead", head), body), footer)];
}

export function search(placeholder) {
  const value = current().query.q;
  return h("input", {
    type: "search",
    name: "q",
    value,
    placeholder,
    "aria-label": placeholder,
    "data-key": "/",
  });
}

/** `options` is a list of values, or their texts by value. Without `all`, the first is the default. */
export function choice(name, all, options) {
  const pairs = Array.isArray(options)
    ? options.map((value) => [value, value])
    : Object.entries(options);
  const option = ([value, text]) =>
    h("option", { value, selected: value === current().query[name] }, text);
  return h("select", { name, "aria-label": name }, all && option(["", all]), pairs.map(option));
}

export function stepBox() {
  const value = current().query.step;
  return h("input", {
    type: "number",
    name: "step",
    min: 0,
    value,
    placeholder: "Step",
    "aria-label": "step",
  });
}

/** A filter that a link has set, and that can only be taken away. */
export function chip(name) {
  const value = current().query[name];
  if (!value) return null;
  return h(
    "a.button.chip",
    { href: changed({ [name]: null }), title: "Remove this filter" },
    h("span", `${name}: ${value}`),
    "×",
  );
}
