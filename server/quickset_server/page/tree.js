// Draws a round's tree with the accepted path along the top, folded until it fits.

import { count, svg } from "./dom.js";

const [CHARACTER, NOTE_CHARACTER, PADDING, GAP, HEIGHT, LINE] = [7.3, 5.6, 7, 16, 33, 39]; // pixels
const MOST_DETAIL = 16; // more boxes than the widest panel has room for

/** The row that guessed a round's token, or -1. The last has one only where the reply ends. */
export const rowThatGuessed = ({ rows, path, tokens }, index) =>
  rows.findIndex((row) => row.parent === path[index] && row.id === tokens[index].id);

export function drawTree(trace, room, headroom) {
  let layout = lay(grow(trace), Infinity);
  let detail = MOST_DETAIL;
  const folded = (lines) => lay(thin(fold(grow(trace), detail), lines), detail ? 16 : Math.floor(room / 40));
  const lines = Math.max(2, Math.floor((headroom + LINE - HEIGHT - 2) / LINE));
  if (layout.height > headroom) layout = lay(thin(grow(trace), lines), Infinity);
  for (; layout.width > room && detail >= 0; detail--) layout = folded(lines);
  const { nodes, width, height } = layout;
  // In reverse, so that the accepted path is painted over the branches that leave it.
  const edges = nodes.flatMap((node) => node.children.map((child) => edge(node, child))).reverse();
  return svg("svg", { width, viewBox: `0 0 ${width} ${height}` }, edges, nodes.map(box));
}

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
  const role = { anchor: "The last token before this round", own: "The model's own token" }[kind];
  const note = { anchor: "start", own: "model" }[kind] ?? `${Math.round(100 * score)}%`;
  return { kind, label, note, hint: `${label}\n${role ?? origin(score, sources)}`, children: [] };
}

function origin(score, sources) {
  if (sources.length) return `Guessed by: ${sources.join(", ")}`;
  return score ? "Forced by the grammar" : "Padding";
}

const below = (node) => node.children.flatMap((child) => [child, ...below(child)]);

/** Leaves `detail` accepted guesses, and half as many steps past the point where they failed. */
function fold(root, detail) {
  const path = [root, ...below(root).filter(({ kind }) => kind === "accepted")];
  const first = 1 + Math.floor(detail / 2);
  const run = path.slice(first, Math.max(first, path.length - Math.ceil(detail / 2)));
  if (run.length > 1) {
    const branches = below(run[0]).length - below(run.at(-1)).length - (run.length - 1);
    const others = branches ? `\nand ${count(branches, "rejected guess", "rejected guesses")}` : "";
    const hint = run.map(({ label }) => label).join("") + others;
    const folded = { ...foldOf("accepted", run.length, hint), children: run.at(-1).children };
    path[first - 1].children[0] = folded;
    path.splice(first, run.length, folded);
  }
  prune(root, path.length + Math.floor(detail / 2));
  return root;
}

/** Folds rejected branches, the last of the fullest fork first, until there are so few lines. */
function thin(root, lines) {
  const leaves = () => below(root).filter(({ children }) => !children.length).length;
  const isRejected = ({ kind }) => kind.startsWith("rejected");
  while (leaves() > lines) {
    const forks = [root, ...below(root)].filter(({ children }) => children.filter(isRejected).length > 1);
    const fork = forks.reduce((most, node) => (node.children.length >= most.children.length ? node : most), forks[0]);
    const sides = [root, ...below(root)].filter(({ children }) => children.length > 1);
    // With one rejected branch left at each fork, those of two forks are counted together.
    const [from, to] = fork ? [fork, fork] : sides;
    if (!to) break;
    const gone = [from.children.pop(), to.children.pop()].flatMap((node) => [node, ...below(node)]);
    const size = gone.reduce((sum, node) => sum + (node.size ?? 1), 0);
    to.children.push(foldOf("rejected", size, "Other guesses"));
  }
  return root;
}

function prune(node, steps) {
  const { length } = below(node);
  if (steps) for (const child of node.children) prune(child, steps - 1);
  else if (length > 1) node.children = [foldOf("rejected", length, "They follow a wrong guess")];
}

const foldOf = (kind, size, hint) =>
  ({ kind: `${kind} folded`, label: `+${size}`, note: kind, hint, size, children: [] });

/** Gives each node its place, and a label of at most `longest` characters. */
function lay(root, longest) {
  const nodes = [];
  const columns = []; // the width at each depth
  let lines = 0;
  (function place(node, depth) {
    const characters = [...node.label];
    if (characters.length > longest) node.label = `${characters.slice(0, longest - 1).join("")}…`;
    const cells = node.label.replace(/[\u2e80-\u{10ffff}]/gu, "ww").length; // CJK and emoji are wide
    const width = Math.max(cells * CHARACTER, node.note.length * NOTE_CHARACTER) + 2 * PADDING;
    Object.assign(node, { depth, width, y: lines * LINE + 1 });
    columns[depth] = Math.max(columns[depth] ?? 0, width);
    nodes.push(node);
    if (!node.children.length) lines++;
    for (const child of node.children) place(child, depth + 1);
  })(root, 0);
  const left = (depth) => columns.slice(0, depth).reduce((x, width) => x + width + GAP, 1);
  for (const node of nodes) node.x = left(node.depth);
  return { nodes, width: left(columns.length) - GAP + 1, height: (lines - 1) * LINE + HEIGHT + 2 };
}

function edge(parent, child) {
  const [from, to] = [parent.y + HEIGHT / 2, child.y + HEIGHT / 2];
  const bend = from === to ? "" : `H${child.x - GAP + 3}q6 0 6 6V${to - 6}q0 6 6 6`;
  return svg("path", { class: child.kind, d: `M${parent.x + parent.width} ${from}${bend}H${child.x}` });
}

function box({ kind, label, note, hint, x, y, width }) {
  return svg(
    "g",
    { class: kind, transform: `translate(${x} ${y})` },
    svg("title", {}, hint),
    svg("rect", { width, height: HEIGHT, rx: 6 }),
    svg("text", { x: width / 2, y: 15 }, label),
    svg("text", { class: "score", x: width / 2, y: 27 }, note),
  );
}
