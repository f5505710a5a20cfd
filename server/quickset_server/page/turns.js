// The turns of the open chat: each question with its reply, and what can be done about them.

import { TOO_LONG, ask, explain, isUnsent, lastSent } from "./ask.js";
import { Chat, newId } from "./chats.js";
import { onEnter } from "./composer.js";
import { $, button, copyButton, html, notify } from "./dom.js";
import { Prose } from "./prose.js";
import { Reply } from "./reply.js";
import { dismiss } from "./round.js";
import { follow, stayAt } from "./scroll.js";
import { areSettingsValid } from "./settings.js";

const ENDINGS = {
  stopped: "Stopped.",
  length: "Cut off by Max tokens, or by the end of the model's context.",
  null: "Unfinished: its tab was closed or reloaded, or is still writing it.",
};
const list = $("#turns");
let views = [];

export function showTurns(chat) {
  const { turns, running } = chat;
  let kept = 0;
  while (kept < turns.length && views[kept]?.turn === turns[kept]) kept++;
  if (kept < views.length || kept < turns.length) {
    for (const stale of views.splice(kept)) stale.element.remove();
    views.push(...turns.slice(kept).map((turn, index) => new View(chat, turn, kept + index)));
    list.append(...views.slice(kept).map((view) => view.element));
    dismiss();
    follow();
  }
  list.classList.toggle("running", Boolean(running));
  const skips = lastSent(turns)?.skips ?? 0;
  for (const view of views) view.show(skips);
}

export const showLastReply = () => views.at(-1).reply.grow();

class View {
  #chat;
  #index;
  #question = html("div", { class: "question" });
  #ending = html("div", { class: "ending" });

  constructor(chat, turn, index) {
    [this.#chat, this.turn, this.#index] = [chat, turn, index];
    const prose = new Prose();
    prose.show(turn.text, true);
    this.#question.append(...turn.images.map((src) => html("img", { src, alt: "Your picture" })));
    this.#question.append(prose.element);
    const edit = button("Edit", () => this.#edit(), { class: "asks" });
    const asked = html("div", { class: "actions asked" }, edit, copyButton(() => turn.text));
    this.reply = new Reply(turn.reply, [
      copyButton(() => turn.reply.answer, { class: "raw", title: "Copy the reply as Markdown" }),
      button("Retry", () => this.#ask(turn), { class: "asks" }),
    ]);
    this.element = html("section", { class: "turn" }, this.#question, asked, this.reply.element);
    this.reply.element.insertBefore(this.#ending, this.reply.element.lastChild);
  }

  show(skips) {
    const { turns, running } = this.#chat;
    const isLast = this.#index === turns.length - 1;
    const isBusy = isLast && Boolean(running);
    this.element.classList.toggle("unseen", this.#index < skips || isUnsent(this.turn));
    this.element.classList.toggle("horizon", this.#index === skips - 1);
    this.reply.show(isBusy);
    this.#ending.replaceChildren(...(isBusy ? [] : this.#describeEnding(isLast)));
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
    if (this.turn === turns.at(-1)) ask(this.#chat, this.#index, question, mustForget);
    else {
      this.#branch(turns.slice(0, this.#index), question, `${name} (branch)`);
      notify("This goes on as a new chat. The old one is still under Chats.");
    }
    if (matchMedia("(pointer: fine)").matches) $("#message").focus();
  }

  #branch(turns, question, title = "") {
    const branch = new Chat(newId(), { settings: this.#chat.fields.settings, title });
    branch.turns = structuredClone(turns);
    ask(branch, turns.length, question);
    location.hash = branch.id;
  }

  #edit() {
    const { text, images } = this.turn;
    const input = html("textarea", { "aria-label": "Your question" }, text);
    const close = () => editor.replaceWith(this.#question);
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
