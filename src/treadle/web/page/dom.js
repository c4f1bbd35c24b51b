// Builds elements. A string only ever becomes a text node, so nothing in a run can be markup.

// Controls, and the marks that reorder text, which would otherwise be unseen or obeyed.
const UNSEEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export function plain(text) {
  return text.replaceAll("\r\n", "\n").replace(UNSEEN, (character) => {
    const code = character.charCodeAt(0);
    return `\\${code > 0xff ? "u" : "x"}${code.toString(16).padStart(2, "0")}`;
  });
}

/** `h("a.chip", {href}, "text")`. The attributes are optional, and `style` is an object. */
export function h(name, ...rest) {
  return build((tag) => document.createElement(tag), name, rest);
}

export function svg(name, ...rest) {
  return build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), name, rest);
}

/** Replaces an element's children. Arrays are flattened; null, undefined and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (isSet(child)) element.append(plain(String(child)));
  }
  return element;
}

/** The text, with each place that has `wanted` marked. */
export function marked(text, wanted) {
  if (!wanted) return text;
  const pattern = new RegExp(`(${wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((piece, n) => (n % 2 ? h("mark", piece) : piece));
}

function build(create, name, rest) {
  const [tag, ...classes] = name.split(".");
  const element = create(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "style")
      Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (isSet(value)) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, rest);
}

function isSet(value) {
  return value !== null && value !== undefined && value !== false;
}
