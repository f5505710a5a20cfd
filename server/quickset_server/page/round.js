// The panel that draws one round's tree, with the accepted path along the top.

import { $, count, svg } from "./dom.js";

const [CHARACTER, PADDING, GAP, HEIGHT, LINE] = [7.3, 8, 18, 33, 39]; // in pixels
const panel = $("#round");
let shown = null;

export function inspect(reply, number) {
  const trace = reply.rounds[number];
  if (!trace) return;
  dismiss();
  shown = { reply, number };
  for (const part of reply.element.querySelectorAll(`[data-round="${number}"]`)) {
    part.classList.add("chosen");
  }
  const guesses = count(trace.rows.length - 1, "guess", "guesses");
  const [title, summary] = number
    ? [`Round ${number}`, `${guesses}, ${count(trace.tokens.length, "token")}`]
    : ["First token", "from reading the prompt"];
  $("b", panel).textContent = title;
  $("span", panel).textContent = summary;
  $(".canvas", panel).replaceChildren(draw(grow(trace)));
  panel.hidden = false;
}

export function dismiss() {
  for (const part of document.querySelectorAll(".chosen")) part.classList.remove("chosen");
  panel.hidden = true;
  shown = null;
}

function move(step) {
  if (step) inspect(shown.reply, shown.number + step);
  else dismiss();
}

for (const button of panel.querySelectorAll("button")) {
  button.onclick = () => move(Number(button.value));
}
addEventListener("keydown", ({ key, target }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1, Escape: 0 }[key];
  if (shown && step !== undefined && !target.matches("input, textarea")) move(step);
});

/** The row that guessed a round's token, or -1. The last has one only where the reply ends. */
export const rowThatGuessed = ({ rows, path, tokens }, index) =>
  rows.findIndex((row) => row.parent === path[index] && row.id === tokens[index].id);

/** The trace's rows as nested nodes, and after the accepted path the model's own token. */
function grow(trace) {
  const { rows, tokens } = trace;
  const path = [...trace.path, rowThatGuessed(trace, tokens.length - 1)];
  const nodes = rows.map((row, index) =>
    newNode(index === 0 ? "anchor" : path.includes(index) ? "accepted" : "rejected", row),
  );
  for (const [index, { parent }] of rows.entries()) {
    nodes[parent]?.children[path.includes(index) ? "unshift" : "push"](nodes[index]);
  }
  const own = newNode("own", tokens.at(-1));
  if (path.at(-1) < 0) nodes[path.at(-2)]?.children.unshift(own);
  return nodes[0] ?? own;
}

function newNode(kind, { token, score, sources }) {
  const label = token.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");
  const role = { anchor: "The last token so far", own: "The model's own" }[kind];
  const note = role ? "" : `${Math.round(100 * score)}%`;
  return { kind, label, note, hint: role ?? origin(score, sources), children: [] };
}

function origin(score, sources) {
  if (sources.length) return `Guessed by: ${sources.join(", ")}`;
  return score ? "Forced by the grammar" : "Padding";
}

function draw(root) {
  const nodes = [];
  const columns = []; // the width at each depth
  let lines = 0;
  (function place(node, depth) {
    const characters = Math.max([...node.label].length, node.note.length);
    Object.assign(node, { depth, y: lines * LINE + 1, width: characters * CHARACTER + 2 * PADDING });
    columns[depth] = Math.max(columns[depth] ?? 0, node.width);
    nodes.push(node);
    if (!node.children.length) lines++;
    for (const child of node.children) place(child, depth + 1);
  })(root, 0);

  const left = (depth) => columns.slice(0, depth).reduce((x, width) => x + width + GAP, 1);
  for (const node of nodes) node.x = left(node.depth);
  // In reverse, so that the accepted path is painted over the branches that leave it.
  const edges = nodes.flatMap((node) => node.children.map((child) => edge(node, child))).reverse();
  const [width, height] = [left(columns.length) - GAP + 1, (lines - 1) * LINE + HEIGHT + 2];
  const drawing = svg("svg", { width, viewBox: `0 0 ${width} ${height}` }, edges, nodes.map(box));
  drawing.style.minWidth = `${0.8 * width}px`; // it shrinks a little to fit, and then scrolls
  return drawing;
}

function edge(parent, child) {
  const [from, to] = [parent.y + HEIGHT / 2, child.y + HEIGHT / 2];
  const bend = from === to ? "" : `H${child.x - GAP + 4}q6 0 6 6V${to - 6}q0 6 6 6`;
  return svg("path", { class: child.kind, d: `M${parent.x + parent.width} ${from}${bend}H${child.x}` });
}

function box({ kind, label, note, hint, x, y, width }) {
  return svg(
    "g",
    { class: kind, transform: `translate(${x} ${y})` },
    svg("title", {}, hint),
    svg("rect", { width, height: HEIGHT, rx: 6 }),
    svg("text", { x: width / 2, y: note ? 15 : 20 }, label),
    svg("text", { class: "score", x: width / 2, y: 27 }, note),
  );
}
