// Keeps the view at the end of the chat, until the reader turns to something else.

import { $ } from "./dom.js";

const view = $("main");
let follows = true;
let isPressed = false; // what is under the pointer must not move between press and release
let lastTop = 0;

export function follow() {
  follows = true;
  keepUp();
}

export function stayAt(element) {
  follows = false;
  element?.scrollIntoView({ block: "nearest" });
  lastTop = view.scrollTop;
}

/** What is in view stays where it is, while `work` changes the height of what lies above. */
export function keepingPlace(work) {
  const { top } = view.getBoundingClientRect();
  const anchor = [...$("#turns").children].find((turn) => turn.getBoundingClientRect().bottom > top);
  const before = anchor?.getBoundingClientRect().top;
  work();
  if (follows || !anchor) return keepUp();
  view.scrollBy(0, anchor.getBoundingClientRect().top - before);
  lastTop = view.scrollTop;
}

function keepUp() {
  if (!follows || isPressed) return;
  view.scrollTo(0, view.scrollHeight);
  lastTop = view.scrollTop;
}

view.onscroll = () => {
  if (view.scrollTop === lastTop) return; // our own doing
  const isAtBottom = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
  follows = isAtBottom || (follows && view.scrollTop > lastTop);
  lastTop = view.scrollTop;
};
view.onpointerdown = () => void (isPressed = true);
for (const kind of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(kind, () => (isPressed = false));
}

const resizes = new ResizeObserver(keepUp);
for (const element of [view, $("#turns")]) resizes.observe(element);
