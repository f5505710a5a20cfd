// One reply on the page: its thinking, its text, a bar for each round, and its speed.

import { html } from "./dom.js";
import { Prose } from "./prose.js";
import { inspect, rowThatGuessed } from "./round.js";

export class Reply {
  rounds = []; // the traces. Number 0 is the first token's, which comes from reading the prompt
  thinking = new Prose();
  answer = new Prose();
  #written = ""; // all tokens' text, with the markers that the server takes out of the deltas
  #tokens = [];
  #totals = { tokens: 0, rounds: 0, decode_ms: 0 };
  #tallest = 4; // the guesses that a bar of full height stands for
  #frame = 0;

  #fold = html("details", { hidden: "" }, html("summary", {}, "Thinking"), this.thinking.element);
  #bars = html("button", { class: "bars", "aria-label": "Show the rounds", hidden: "" });
  #speed = html("span", { class: "speed" });
  element = html(
    "article",
    { class: "reply", "aria-busy": true },
    this.#fold,
    this.answer.element,
    html("footer", {}, this.#speed, this.#bars),
  );

  constructor() {
    this.element.onclick = ({ target }) => {
      const number = target === this.#bars ? 1 : target.dataset.round;
      if (number && getSelection().isCollapsed) inspect(this, Number(number));
    };
  }

  add({ choices: [choice], usage, timings }) {
    if (choice?.trace) this.#addRound(choice.trace);
    this.thinking.text += choice?.delta.reasoning_content ?? "";
    this.answer.text += choice?.delta.content ?? "";
    if (choice?.finish_reason === "length") this.note("Cut off at the token limit.");
    if (usage) this.#totals = { ...timings, tokens: usage.completion_tokens };
    this.#frame ||= requestAnimationFrame(() => this.#render());
  }

  note(text, kind = "note") {
    this.element.append(html("p", { class: kind }, text));
  }

  finish() {
    this.#render();
    this.element.setAttribute("aria-busy", false);
  }

  #addRound(trace) {
    const round = this.rounds.push(trace) - 1;
    for (const [index, { text }] of trace.tokens.entries()) {
      const start = this.#written.length;
      const isGuessed = rowThatGuessed(trace, index) >= 0;
      this.#written += text;
      this.#tokens.push({ start, end: this.#written.length, round, isGuessed });
    }
    this.#totals = { tokens: this.#tokens.length, rounds: round, decode_ms: trace.decode_ms };
    if (round === 0) return;
    const bar = html("i", { "data-round": round });
    bar.style.setProperty("--guessed", trace.tokens.length - 1);
    this.#tallest = Math.max(this.#tallest, trace.tokens.length - 1);
    this.#bars.style.setProperty("--tallest", this.#tallest);
    this.#bars.append(bar);
    this.#bars.hidden = false;
  }

  #render() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.#fold.hidden = !this.thinking.text;
    this.#paint(this.thinking, this.#written.indexOf(this.thinking.text));
    this.#paint(this.answer, this.#written.lastIndexOf(this.answer.text));
    const { tokens, rounds, decode_ms } = this.#totals;
    if (!rounds) return;
    const figure = (value, unit) => html("span", {}, html("b", {}, value), ` ${unit}`);
    this.#speed.replaceChildren(
      figure(((1000 * (tokens - 1)) / decode_ms).toFixed(1), "tokens/s"),
      figure(((tokens - 1) / rounds).toFixed(2), "tokens/round"),
      figure(tokens, "tokens"),
    );
  }

  /** `offset` is where the prose's text lies in all that was written, or -1 if nowhere. */
  #paint(prose, offset) {
    if (offset < 0) return prose.render((from, to) => [prose.text.slice(from, to)]);
    prose.render((from, to) => this.#spans(offset + from, offset + to));
  }

  #spans(from, to) {
    return this.#tokens
      .filter(({ start, end }) => Math.max(start, from) < Math.min(end, to))
      .map(({ start, end, round, isGuessed }) => {
        const text = this.#written.slice(Math.max(start, from), Math.min(end, to));
        return html("span", { class: isGuessed ? "guessed" : "own", "data-round": round }, text);
      });
  }
}
