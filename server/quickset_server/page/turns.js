// The turns of the open chat: each question with its reply, and what can be done about them.

import { TOO_LONG, ask, explain, isUnsent, skipsFor } from "./ask.js";
import { Chat, newId, unusedTitle } from "./chats.js";
import { onEnter } from "./composer.js";
import { $, button, copyButton, html, isTouch, notify } from "./dom.js";
import { Reply } from "./reply.js";
import { dismiss } from "./round.js";
import { follow, keepingPlace, stayAt } from "./scroll.js";
import { areSettingsValid } from "./settings.js";

const ENDINGS = {
  stopped: "Stopped.",
  length: "Cut off by Max tokens, or by the end of the model's context.",
  null: "Unfinished: its tab was closed or reloaded, or is still writing it.",
};
const list = $("#turns");
const AT_ONCE = 4; // of the last turns. Earlier ones are drawn as they come near the view
let views = [];

const nearby = new IntersectionObserver(
  (entries) => {
    const near = new Set(entries.filter((entry) => entry.isIntersecting).map(({ target }) => target));
    keepingPlace(() => views.filter((view) => near.has(view.element)).forEach((view) => view.draw()));
  },
  { root: $("main"), rootMargin: "150%" },
);

export function showTurns(chat) {
  const { turns, running, fields } = chat;
  let kept = 0;
  while (kept < turns.length && views[kept]?.turn === turns[kept]) kept++;
  if (kept < views.length || kept < turns.length) {
    const stale = views.splice(kept);
    const edits = stale.flatMap((view) => view.close());
    views.push(...turns.slice(kept).map((turn, index) => new View(chat, turn, kept + index)));
    list.append(...views.slice(kept).map((view) => view.element));
    for (const view of views.slice(-AT_ONCE)) view.draw();
    dismiss();
    follow();
    for (const edit of edits) keep(edit, chat);
  }
  list.classList.toggle("running", Boolean(running));
  const skips = skipsFor(turns, fields.settings);
  for (const view of views) view.show(skips);
}

/** An edit whose turn has left the page goes on at the turn's successor, or in its chat's draft. */
function keep({ chat, index, text }, shown) {
  if (chat === shown && views[index]) views[index].edit(text);
  else chat.change({ draft: [chat.fields.draft, text].filter(Boolean).join("\n\n") });
}

export const showLastReply = () => views.at(-1).reply.grow();

class View {
  #chat;
  #index;
  #question = html("div", { class: "question" });
  #ending = html("div", { class: "ending" });
  #editButton = button("Edit", () => this.edit(this.turn.text), { class: "asks" });
  #input = null; // of an open edit
  #isDrawn = false;
  #endingShown = null;

  constructor(chat, turn, index) {
    [this.#chat, this.turn, this.#index] = [chat, turn, index];
    this.#question.append(...turn.images.map((src) => html("img", { src, alt: "Your picture" })));
    this.#question.append(html("div", { class: "typed", dir: "auto" }, turn.text));
    const asked = html("div", { class: "actions asked" }, this.#editButton, copyButton(() => turn.text));
    this.reply = new Reply(turn.reply, [
      copyButton(() => turn.reply.answer, { class: "raw", title: "Copy the reply as Markdown" }),
      button("Retry", () => this.#ask(turn), { class: "asks" }),
    ]);
    this.element = html("section", { class: "turn" }, this.#question, asked, this.reply.element);
    this.reply.element.insertBefore(this.#ending, this.reply.element.lastChild);
    nearby.observe(this.element);
  }

  /** Until then its reply is plain text, which costs little and can be searched. */
  draw() {
    if (this.#isDrawn) return;
    this.#isDrawn = true;
    nearby.unobserve(this.element);
    this.reply.show(this.#isBusy);
  }

  /** Takes it off the page. Gives its open edit, if that has changed anything. */
  close() {
    const text = this.#input?.value ?? this.turn.text;
    nearby.unobserve(this.element);
    this.element.remove();
    return text === this.turn.text ? [] : [{ chat: this.#chat, index: this.#index, text }];
  }

  get #isBusy() {
    return this.turn === this.#chat.turns.at(-1) && Boolean(this.#chat.running);
  }

  show(skips) {
    const isLast = this.turn === this.#chat.turns.at(-1);
    this.element.classList.toggle("unseen", this.#index < skips || isUnsent(this.turn));
    this.element.classList.toggle("horizon", this.#index === skips - 1);
    const state = `${this.#isBusy} ${isLast}`;
    if (state === this.#endingShown) return; // its buttons keep the focus
    this.#endingShown = state;
    if (this.#isDrawn) this.reply.show(this.#isBusy);
    this.#ending.replaceChildren(...(this.#isBusy ? [] : this.#describeEnding(isLast)));
  }

  #describeEnding(isLast) {
    const { reply, skips } = this.turn;
    const note = (text, kind = "note") => html("p", { class: kind }, text);
    if (!reply.error) return ENDINGS[reply.end] ? [note(ENDINGS[reply.end])] : [];
    if (!isLast) return [note(reply.answer ? "Cut off by an error." : "Not sent to the model.")];
    const isAlone = this.#chat.turns.slice(skips, this.#index).every(isUnsent);
    const error = note(explain(reply.error, isAlone), "error");
    if (reply.error.reason !== TOO_LONG || isAlone) return [error];
    return [
      error,
      button("Go on without the oldest messages", () => this.#ask(this.turn, true), { class: "way" }),
      button("Ask in a new chat", () => this.#branch([], this.turn), { class: "way" }),
    ];
  }

  /** Later turns are never dropped: a change before them goes on in a chat of its own. */
  #ask(question, mustForget) {
    const { turns, running, name } = this.#chat;
    if (running || !areSettingsValid()) return;
    this.#closeEditor();
    if (this.turn === turns.at(-1)) ask(this.#chat, this.#index, question, mustForget);
    else {
      this.#branch(turns.slice(0, this.#index), question, unusedTitle(name, "branch"));
      notify("This goes on as a new chat. The old one is still under Chats.");
    }
    if (!isTouch()) $("#message").focus();
  }

  #branch(turns, question, title = "") {
    const branch = new Chat(newId(), { settings: this.#chat.fields.settings, title });
    branch.turns = structuredClone(turns);
    ask(branch, turns.length, question);
    location.hash = branch.id;
    if (!isTouch()) $("#message").focus();
  }

  #closeEditor() {
    this.#input?.parentElement.replaceWith(this.#question);
    this.#input = null;
  }

  edit(text) {
    const { images } = this.turn;
    const input = (this.#input = html("textarea", { "aria-label": "Your question" }, text));
    const close = () => {
      this.#closeEditor();
      this.#editButton.focus();
    };
    const send = () => {
      if (this.#chat.running || !(input.value.trim() || images.length)) return;
      this.#ask({ text: input.value, images });
    };
    const buttons = [button("Cancel", close), button("Ask again", send, { class: "primary" })];
    const editor = html("div", { class: "editor" }, input, buttons);
    input.onkeydown = (event) => (event.key === "Escape" ? close() : onEnter(send)(event));
    this.#question.replaceWith(editor);
    input.focus();
    input.setSelectionRange(text.length, text.length);
    stayAt(editor);
  }
}
