// Shows growing text as Markdown, which the server parses (markdown.py).
// Elements are changed in place, so a selection, a scroll position or a click outlives an update.

import { access, markdown } from "./api.js";
import { copyButton, html, mathml } from "./dom.js";

const PAUSE_MS = 60; // between two parses, at least
const OPEN_BLOCKS = 2; // more text can change the last block, or join it to the one before

const asWritten = (text) => [{ tag: "p", attributes: {}, children: [{ text, at: 0 }], at: 0 }];

export class Prose {
  element = html("div", { class: "prose" });
  #paint;
  #wanted = null;
  #shown = null;
  #starts = []; // of each block on show
  #isParsing = false;

  /** `paint(text, at)` gives the nodes for the stretch of the text that starts at `at`. */
  constructor(paint = (text) => [text]) {
    this.#paint = paint;
  }

  /** Shows a text as it is written, until `show` is called. */
  preview(text) {
    if (text) patch(this.element, [{ tag: "p", attributes: {}, children: [text] }]);
  }

  async show(text, isWhole) {
    if (!text || (text === this.#wanted?.text && isWhole === this.#wanted.isWhole)) return;
    if (isWhole && !this.#wanted) this.#place(asWritten(text), 0, 0);
    this.#wanted = { text, isWhole };
    this.element.ariaBusy = true;
    if (this.#isParsing) return;
    this.#isParsing = true;
    while (this.#shown !== this.#wanted) {
      const start = performance.now();
      await this.#parse((this.#shown = this.#wanted));
      this.element.ariaBusy = !(this.#shown.isWhole && this.#shown === this.#wanted);
      // The parser shares the interpreter with the engine, so it gets a small part of the time.
      const pause = Math.min(1000, Math.max(PAUSE_MS, 5 * (performance.now() - start)));
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    this.#isParsing = false;
  }

  /** A whole text is parsed from its start, since a link's address may be defined anywhere. */
  async #parse({ text, isWhole }) {
    const kept = isWhole ? 0 : Math.max(0, this.#starts.length - OPEN_BLOCKS);
    const from = kept && this.#starts[kept];
    try {
      this.#place(await markdown(text.slice(from)), kept, from);
    } catch {
      // What was parsed before stays, except for the blocks that are still open.
      const sure = Math.max(0, this.#starts.length - OPEN_BLOCKS);
      const rest = sure && this.#starts[sure];
      this.#place(asWritten(text.slice(rest)), sure, rest);
      access.addEventListener("key", () => this.#parse(this.#wanted), { once: true });
    }
  }

  #place(blocks, kept, from) {
    const painted = (node) =>
      node.formula ? [{ tag: "math", attributes: node, children: [] }]
      : node.tag ? [{ ...node, children: node.children.flatMap(painted) }]
      : this.#paint(node.text, from + node.at);
    patch(this.element, blocks.flatMap(painted), kept);
    this.#starts.splice(kept, Infinity, ...blocks.map(({ at }) => from + at));
  }
}

const made = new WeakMap(); // element -> what it was made from, and where its children go

/** Makes the children of `parent`, after the first `kept`, into `nodes`. */
function patch(parent, nodes, kept = 0) {
  let old = parent.childNodes[kept];
  for (const node of nodes) {
    const kind = node.tag ? JSON.stringify([node.tag, node.attributes]) : "text";
    if (made.get(old)?.kind !== kind) {
      const [element, inner] = node.tag ? create(node) : [new Text()];
      made.set(element, { kind, inner: inner ?? element });
      if (old) old.replaceWith(element);
      else parent.append(element);
      old = element;
    }
    if (node.tag) patch(made.get(old).inner, node.children);
    else if (node.startsWith(old.data)) old.appendData(node.slice(old.length));
    else old.data = node;
    old = old.nextSibling;
  }
  while (parent.childNodes.length > kept + nodes.length) parent.lastChild.remove();
}

/** Its source stays with it, for the pointer and for a selection that is copied. */
function typeset({ formula, source }) {
  const build = (node) => (node.tag ? mathml(node.tag, node.attributes, node.children.map(build)) : node);
  const written = html("span", { class: "source", "aria-hidden": true }, source);
  return html("span", { class: "formula", title: source }, build(formula), written);
}

function create({ tag, attributes }) {
  if (tag === "math") return [typeset(attributes), new DocumentFragment()];
  if (tag === "pre") {
    const code = html("pre", { tabindex: 0 });
    const caption = html("figcaption", {}, attributes.language, copyButton(() => code.textContent));
    return [html("figure", {}, caption, code), code];
  }
  const element = html(tag, attributes);
  if (tag === "table") return [html("div", { class: "table" }, element), element];
  if (/^(p|h\d|ul|ol)$/.test(tag)) element.dir = "auto";
  return [element];
}
