// The panel that shows one round: what came of it in words, and its tree.

import { $, count, isTouch } from "./dom.js";
import { stayAt } from "./scroll.js";
import { drawTree, rowThatGuessed } from "./tree.js";

const panel = $("#round");
const [canvas, unfold] = [$(".canvas", panel), $("#unfold")];
let shown = null;
let opener = null; // what had the focus, if the keyboard opened the panel

/** `clicked` stays in view. Without it, the round's first token comes into view. */
export function inspect(reply, number, clicked, isByKey = false) {
  const trace = reply.rounds[number];
  if (!trace) return;
  unmark();
  shown = { reply, number, isUnfolded: false };
  const parts = [...reply.element.querySelectorAll(`[data-round="${number}"]`)];
  for (const part of parts) part.classList.add("chosen");
  $("b", panel).textContent = number ? `Round ${number}` : "First token";
  $(".outcome", panel).textContent = number ? outcome(trace) : "It comes from reading the prompt";
  panel.hidden = false;
  if (isByKey) opener = clicked;
  if (isByKey) panel.focus();
  draw();
  stayAt(clicked ?? parts.find((part) => part.checkVisibility()));
}

function outcome(trace) {
  const guesses = trace.rows.length - 1;
  if (!guesses) return "No guesses, so the model wrote one token";
  const accepted = trace.tokens.filter((_, index) => rowThatGuessed(trace, index) >= 0).length;
  return `${accepted} of ${count(guesses, "guess", "guesses")} accepted`;
}

/** The width and the height in pixels that a tree may take. */
const room = () => [canvas.clientWidth, parseFloat(getComputedStyle(canvas).maxHeight)];

function draw() {
  const { reply, number, isUnfolded } = shown;
  const drawing = drawTree(reply.rounds[number], ...(isUnfolded ? [Infinity, Infinity] : room()));
  canvas.replaceChildren(drawing);
  canvas.classList.toggle("unfolded", isUnfolded);
  const canFold = Boolean(isUnfolded || $(".folded", drawing));
  if (!canFold && document.activeElement === unfold) panel.focus();
  unfold.hidden = !canFold;
  unfold.textContent = isUnfolded ? "Fold" : "Unfold";
  canvas.scrollTo(0, 0);
  if (isUnfolded) $("g.own", drawing)?.scrollIntoView({ block: "nearest", inline: "center" });
}

function toggleFolds() {
  shown.isUnfolded = !shown.isUnfolded;
  draw();
}

function unmark() {
  for (const part of document.querySelectorAll(".chosen")) part.classList.remove("chosen");
}

export function dismiss() {
  unmark();
  if (panel.contains(document.activeElement)) (opener ?? (isTouch() ? null : $("#message")))?.focus();
  panel.hidden = true;
  shown = opener = null;
}

function move(step) {
  if (step) inspect(shown.reply, shown.number + step);
  else dismiss();
}

for (const button of panel.querySelectorAll("button[value]")) {
  button.onclick = () => move(Number(button.value));
}
unfold.onclick = toggleFolds;
canvas.onclick = ({ target }) => void (target.closest(".folded") && toggleFolds());
addEventListener("resize", () => shown && draw());
addEventListener("keydown", ({ key, target, altKey, metaKey }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1, Escape: 0 }[key];
  const isTheirs = altKey || metaKey || (step && target.matches("input, textarea, select"));
  if (shown && step !== undefined && !isTheirs) move(step);
});
