// A conversation: text, images, reasoning, tool calls and what the tools gave back.

import { h, marked } from "../dom.js";
import { plural } from "../format.js";
import { imageUrl } from "../route.js";
import { badge } from "./marks.js";

/** `wanted` is text to mark. With `stops`, j and k move from message to message. */
export function transcript(entries, { wanted, stops } = {}) {
  return h(
    "div.transcript",
    entries.map((entry) => message(entry, wanted, stops)),
  );
}

export function report({ failure, report }, wanted) {
  return [
    failure && h("div.verdict.failed", h("h3", "Failure"), h("pre", marked(failure, wanted))),
    report && h("div.verdict", h("h3", "Grader's report"), h("pre", marked(report, wanted))),
  ].filter(Boolean);
}

function message(entry, wanted, stops) {
  const { role, name, pieces, reasoning, calls = [], hidden, tokens, cut_off } = entry;
  const sampled = tokens !== undefined;
  const silent = !pieces.some(Boolean) && !calls.length && !reasoning;
  const content = (piece, n) => (n % 2 ? image(piece) : piece && text(piece, role, wanted));
  return h(
    `article.message.${sampled ? "sampled" : ""}`,
    { "data-role": role, "data-stop": stops, tabindex: stops && -1 },
    h(
      "div.who",
      h("b", role),
      name && h("span.mono", name),
      tokens > 0 && h("span", plural(tokens, "token")),
      cut_off && badge("cut off", "warn"),
      hidden && badge("not shown to the agent", "warn"),
    ),
    reasoning &&
      h(
        "details.reasoning",
        { open: true },
        h("summary", "reasoning"),
        h("pre", marked(reasoning.trim(), wanted)),
      ),
    pieces.map(content).filter(Boolean),
    calls.map((call) => h("div.call", h("b.mono", call.name), fields(call.arguments, wanted))),
    silent && h("p.note", "(nothing)"),
  );
}

function text(content, role, wanted) {
  const pairs = role === "tool" && asFields(content);
  return pairs ? fields(pairs, wanted) : h("pre", marked(content, wanted));
}

/** Many tools answer in JSON, whose output is unreadable until its line breaks are real. */
function asFields(content) {
  try {
    const value = JSON.parse(content);
    if (value?.constructor !== Object || !Object.keys(value).length) return null;
    return Object.entries(value).map(([key, v]) => [
      key,
      typeof v === "string" ? v : JSON.stringify(v),
    ]);
  } catch {
    return null;
  }
}

function fields(pairs, wanted) {
  return h(
    "dl.fields",
    pairs.map(([key, value]) => [h("dt", key), h("dd", h("pre", marked(value, wanted)))]),
  );
}

function image(source) {
  const zoom = ({ currentTarget }) => currentTarget.classList.toggle("full");
  const shown = h("img", { src: imageUrl(source), alt: "An image that the model was shown" });
  return h("button.picture", { onclick: zoom, title: "Enlarge or shrink" }, shown);
}
