// One reply on the page: its thinking, its text, a bar for each round, and its speed.

import { html } from "./dom.js";
import { Prose } from "./prose.js";
import { inspect } from "./round.js";
import { stayAt } from "./scroll.js";
import { shortName } from "./settings.js";
import { rowThatGuessed } from "./tree.js";

export class Reply {
  #reply;
  #isBusy = false;
  #counted = 0; // the rounds that have their tokens and their bar
  #written = ""; // all tokens' text, with the markers that the server takes out of the deltas
  #tokens = [];
  #offsets = {}; // where the thinking and the answer lie in all that was written, or -1
  #tallest = 4; // the guesses that a bar of full height stands for
  #frame = 0;

  #thinking = new Prose((text, at) => this.#spans(text, this.#offsets.thinking, at));
  #answer = new Prose((text, at) => this.#spans(text, this.#offsets.answer, at));
  #fold = html("details", { hidden: "" }, html("summary", {}, "Thinking"), this.#thinking.element);
  #progress = html("p", { class: "progress note", hidden: "" });
  #bars = html("span", { class: "bars" });
  #chart = html("button", { class: "chart", hidden: "" }, "Tokens from each round", this.#bars);
  #speed = html("span", { class: "speed" });

  constructor(reply, buttons) {
    this.#reply = reply;
    const model = html("span", { class: "note" }, reply.model ? shortName(reply.model) : "");
    const actions = html("div", { class: "actions" }, buttons, model);
    const footer = html("footer", {}, html("div", {}, this.#speed, actions), this.#chart);
    const parts = [this.#progress, this.#fold, this.#answer.element, footer];
    this.element = html("article", { class: "reply" }, parts);
    this.#answer.preview(reply.answer);
    this.#fold.ontoggle = () => {
      if (this.#fold.open && (this.#reply.answer || !this.#isBusy)) stayAt(this.#fold.firstChild);
      this.#render();
    };
    this.element.onclick = ({ target, detail }) => {
      const number = target.dataset.round ?? (this.#chart.contains(target) && 1);
      if (!number || target.closest("a") || !getSelection().isCollapsed) return;
      inspect(this, Number(number), target, !detail);
    };
  }

  /** The traces. Number 0 is the first token's, which comes from reading the prompt. */
  get rounds() {
    return this.#reply.rounds;
  }

  show(isBusy) {
    this.element.ariaBusy = this.#isBusy = isBusy;
    this.#render();
  }

  grow() {
    this.#frame ||= requestAnimationFrame(() => this.#render());
  }

  #render() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { thinking, answer } = this.#reply;
    while (this.#counted < this.rounds.length) this.#addRound(this.#counted++);
    this.#offsets.thinking = this.#written.indexOf(thinking);
    this.#offsets.answer = this.#written.lastIndexOf(answer);
    this.#fold.hidden = !thinking;
    if (this.#fold.open) this.#thinking.show(thinking, !this.#isBusy);
    this.#answer.show(answer, !this.#isBusy);
    this.element.classList.toggle("empty", !answer);
    this.#showProgress();
    this.#showSpeed();
  }

  #addRound(round) {
    const trace = this.rounds[round];
    for (const [index, { text }] of trace.tokens.entries()) {
      const kind = rowThatGuessed(trace, index) >= 0 ? "guessed" : "own";
      this.#written += text;
      this.#tokens.push({ end: this.#written.length, attributes: { class: kind, "data-round": round } });
    }
    if (round === 0) return;
    const bar = html("i", { "data-round": round });
    bar.style.setProperty("--guessed", trace.tokens.length - 1);
    this.#tallest = Math.max(this.#tallest, trace.tokens.length - 1);
    this.#bars.style.setProperty("--tallest", this.#tallest);
    this.#bars.append(bar);
    this.#chart.hidden = false;
  }

  #showProgress() {
    const { progress, thinking, answer } = this.#reply;
    this.#progress.hidden = !(this.#isBusy && progress && !thinking && !answer);
    if (this.#progress.hidden) return;
    const { processed, total } = progress;
    const text = `Reading the prompt: ${processed.toLocaleString()} of ${total.toLocaleString()} tokens`;
    this.#progress.replaceChildren(html("progress", { value: processed, max: total }), text);
  }

  #showSpeed() {
    const soFar = { ...this.rounds.at(-1), tokens: this.#tokens.length, rounds: this.#counted - 1 };
    const { tokens, rounds, decode_ms } = this.#reply.totals ?? soFar;
    if (!(rounds > 0)) return;
    const figure = (value, unit) => html("span", {}, html("b", {}, value), ` ${unit}`);
    this.#speed.replaceChildren(
      figure(((1000 * (tokens - 1)) / decode_ms).toFixed(1), "tokens/s"),
      figure(((tokens - 1) / rounds).toFixed(2), "tokens/round"),
      figure(tokens, "tokens"),
    );
  }

  /** Cuts `text`, which stands at `offset + at` in all that was written, into its tokens. */
  #spans(text, offset, at) {
    if (offset < 0) return [text];
    const [start, spans] = [offset + at, []];
    for (let index = this.#tokenAt(start), done = 0; done < text.length; index++) {
      const { end = Infinity, attributes } = this.#tokens[index] ?? {};
      const piece = text.slice(done, end - start);
      if (piece) spans.push(attributes ? { tag: "span", attributes, children: [piece] } : piece);
      done += piece.length;
    }
    return spans;
  }

  #tokenAt(place) {
    let [low, high] = [0, this.#tokens.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.#tokens[middle].end > place) high = middle;
      else low = middle + 1;
    }
    return low;
  }
}
