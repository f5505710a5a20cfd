// Every chat, kept in step with the store and with other tabs.
//
// A turn is { text, images, room, skips, reply }. `skips` counts the turns at the start of the chat
// that were left out of its prompt, to fit in `room` tokens. ask.js makes the reply.

import { notify } from "./dom.js";
import * as store from "./store.js";

export const chats = new Map();
/** Fires "fields", "turns", "reply" (it has grown) and "fork" (a new id), with the chat. */
export const changes = new EventTarget();
const erased = new Set(); // ids, so that a late word from another tab brings none back
const tabs = new BroadcastChannel("quickset");

export const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map(base36).join("");
const base36 = (number) => number.toString(36);

export class Chat {
  fields = { title: "", updated: 0, settings: {}, draft: "", images: [] };
  turns = [];
  running = null; // the AbortController of the reply under way
  trouble = null; // why the store lacks some of this chat
  #revision = 0; // of the stored turns that `turns` grew from
  #isStale = true; // whether the store may have newer turns
  #queue = Promise.resolve(); // of reads and writes of the turns

  constructor(id, fields) {
    this.id = id;
    Object.assign(this.fields, fields);
    chats.set(id, this);
  }

  get name() {
    const { title, draft, images } = this.fields;
    return title || titleOf(draft, images);
  }

  announce(kind) {
    changes.dispatchEvent(new CustomEvent(kind, { detail: this }));
  }

  async change(fields) {
    if (erased.has(this.id)) return;
    // The first write takes along the settings that a new chat has inherited.
    if (!this.fields.updated) fields = { ...this.fields, ...fields, updated: Date.now() };
    Object.assign(this.fields, fields);
    this.announce("fields");
    tabs.postMessage({ id: this.id, fields });
    if (this.trouble) return this.save(0);
    await store.writeFields(this.id, fields).catch((error) => this.#setTrouble(error));
  }

  load() {
    return this.#enqueue(async () => {
      if (!this.#isStale || this.running || this.trouble) return;
      const { revision, turns } = await store.readTurns(this.id);
      if (this.running) return;
      // A turn that is unchanged stays the same object, so that its place on the page is kept.
      const same = (turn, index) => (isSame(turn, this.turns[index]) ? this.turns[index] : turn);
      [this.#revision, this.turns, this.#isStale] = [revision, turns.map(same), false];
      this.announce("turns");
    });
  }

  /** Stores the turns from `first` on. Other tabs hear of it unless it `isInterim`. */
  save(first, isInterim = false) {
    return this.#enqueue(async () => {
      if (!chats.has(this.id)) return;
      const write = (...what) => store.writeTurns(this.id, this.#revision, this.turns, ...what);
      const isWhole = this.trouble || !this.#revision; // the store lacks the earlier turns
      if (!(await (isWhole ? write(0, this.fields) : write(first, {})))) {
        if (erased.has(this.id)) return;
        this.#fork();
        await write(0, this.fields);
      }
      [this.#revision, this.#isStale] = [this.#revision + 1, false];
      this.#setTrouble(null);
      if (!isInterim) tabs.postMessage({ id: this.id, fields: this.fields, hasNewTurns: true });
    });
  }

  async erase() {
    tabs.postMessage({ id: this.id, isErased: true });
    await this.#forget();
    for (const chat of chats.values()) if (chat.trouble) chat.save(0); // there may be room now
  }

  /** Takes in what another tab has done. */
  hear({ fields, hasNewTurns, isErased }) {
    if (isErased) return this.#forget(); // again, after any write of this tab's that was under way
    if (!hasNewTurns) Object.assign(this.fields, fields);
    this.#isStale ||= hasNewTurns;
    this.announce("fields");
  }

  async #forget() {
    this.running?.abort();
    erased.add(this.id);
    chats.delete(this.id);
    await this.#enqueue(() => store.erase(this.id));
    this.announce("fields");
  }

  /** Another tab has written to this chat meanwhile. It keeps the id, and this becomes a copy. */
  #fork() {
    const { id } = this;
    new Chat(id, this.fields);
    [this.id, this.#revision] = [newId(), 0];
    chats.set(this.id, this);
    this.change({ ...this.fields, title: unusedTitle(this.name, "copy") });
    notify("Another tab changed this chat meanwhile, so yours goes on as a copy. Both are kept.");
    this.announce("fork");
  }

  #enqueue(work) {
    return (this.#queue = this.#queue.then(work).catch((error) => this.#setTrouble(error)));
  }

  #setTrouble(error) {
    if (error === this.trouble) return;
    this.trouble = error;
    this.announce("fields");
  }
}

export const titleOf = (text, images) =>
  [...text.slice(0, 500).trim().split("\n")[0]].slice(0, 60).join("") || (images[0] ? "Picture" : "");

/** Such as "Title (branch 2)". A branch of a branch counts on. */
export function unusedTitle(title, kind) {
  const taken = new Set([...chats.values()].map((chat) => chat.name));
  const stem = title.replace(/ \((branch|copy)( \d+)?\)$/, "");
  for (let number = 1; ; number++) {
    const next = `${stem} (${kind}${number > 1 ? ` ${number}` : ""})`;
    if (!taken.has(next)) return next;
  }
}

const isSame = (turn, other) =>
  turn.text === other?.text &&
  ["answer", "thinking", "end"].every((key) => turn.reply[key] === other.reply[key]) &&
  turn.reply.error?.message === other.reply.error?.message;

export const newestFirst = () =>
  [...chats.values()].sort((a, b) => b.fields.updated - a.fields.updated);

tabs.onmessage = ({ data }) =>
  erased.has(data.id) || (chats.get(data.id) ?? new Chat(data.id, data.fields)).hear(data);

addEventListener("beforeunload", (event) => {
  const isAtRisk = (chat) => chat.running || (chat.trouble && chat.name);
  if ([...chats.values()].some(isAtRisk)) event.preventDefault();
});

// If the store cannot be read, each chat says so when it is opened.
for (const [id, fields] of await store.readFields().catch(() => [])) new Chat(id, fields);
