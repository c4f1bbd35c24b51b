// A whole and its parts: one bar, and a row for each part.

import { h } from "../dom.js";
import { percent } from "../format.js";
import { sum } from "../stats.js";

/** A part is `{name, value, colour, href, parts}`; its own parts are listed under it. */
export function shares(title, parts, format) {
  const shown = parts.filter(({ value }) => value > 0);
  if (!shown.length) return null;
  const total = sum(shown.map(({ value }) => value));
  const row = ({ name, value, colour, href, parts = [] }, inner) => [
    h(
      `${href ? "a" : "div"}.share.${inner ? "inner" : ""}`,
      { href, title: inner && name, "data-stop": Boolean(href) },
      h("i.key", { style: { color: colour ?? "transparent" } }),
      h("span.name", name),
      h("b", format(value)),
      h("span.note", percent(value / total)),
    ),
    parts.map((part) => row(part, true)),
  ];
  const slice = ({ value, colour }) =>
    h("i", { style: { color: colour, "flex-grow": (value / total) * 100 } });
  return h(
    "div.shares",
    h("div.head", h("h3", title), h("span.note", format(total))),
    h("div.bar", shown.map(slice)),
    shown.map((part) => row(part, false)),
  );
}
