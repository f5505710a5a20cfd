// Puts a question to the model, and keeps the reply in its turn as it comes.

import * as api from "./api.js";
import { titleOf } from "./chats.js";
import { notify } from "./dom.js";
import { loadModels, modelFor } from "./settings.js";

export const TOO_LONG = "context_length_exceeded";
const SYSTEM_TOO_LONG = "system_too_long";
const SAVE_MS = 1000;

/** A question that failed is left out of later prompts, or one that is too long would block them. */
export const isUnsent = ({ reply }) => Boolean(reply.error && !reply.answer);

export const lastSent = (turns) => turns.findLast((turn) => !isUnsent(turn));

/** Half of what is left, so that the next turns fit too and find their prefix in the cache. */
const skipMore = (skips, index) => Math.ceil((skips + index) / 2);

/** How many first turns the next prompt leaves out. They return for a model with more room. */
export function skipsFor(turns, settings) {
  const [last, card] = [lastSent(turns), modelFor(settings)];
  const isSame = !card || (last?.reply.model === card.id && !(card.max_input_tokens > last.room));
  return isSame ? (last?.skips ?? 0) : 0;
}

/**
 * Makes the question turn `index`, and the last. It `mustForget` old turns if it was too long.
 * An answer that it replaces stays in the store until there is a new one, and comes back if not.
 */
export async function ask(chat, index, { text, images }, mustForget = false) {
  const { turns, fields } = chat;
  const { id: model, max_input_tokens: room } = modelFor(fields.settings) ?? {};
  const skips = Math.min(index, skipsFor(turns.slice(0, index + 1), fields.settings));
  const reply = { model, thinking: "", answer: "", rounds: [], end: null, error: null };
  const turn = { text, images, room, skips: mustForget ? skipMore(skips, index) : skips, reply };
  const [replaced] = turns.splice(index, Infinity, turn);
  const { signal } = (chat.running = new AbortController());
  notify("");
  chat.change({ title: fields.title || titleOf(text, images), updated: Date.now() });
  chat.announce("turns");
  const hadAnswer = Boolean(replaced?.reply.answer);
  if (!hadAnswer) chat.save(index);
  const saver = setInterval(() => !hadAnswer && (reply.answer || reply.thinking) && chat.save(index, true), SAVE_MS);
  try {
    await stream(chat, turn, signal, turns.slice(0, index).some(({ skips }) => skips));
  } catch ({ reason, message }) {
    if (signal.aborted) reply.end = "stopped";
    else reply.error = { reason, message };
    if (reason === TOO_LONG && (await isSystemTooLong(chat, model))) reply.error.reason = SYSTEM_TOO_LONG;
  }
  clearInterval(saver);
  if (hadAnswer && (reply.error || !reply.answer)) {
    turns[index] = replaced;
    const isEdit = replaced.text !== text;
    if (isEdit) chat.change({ draft: [chat.fields.draft, text].filter(Boolean).join("\n\n") });
    const kept = `The earlier reply is kept${isEdit ? ", and your new question is below" : ""}.`;
    if (reply.error) notify(`${explain(reply.error, !lastSent(turns.slice(turn.skips, index)))} ${kept}`);
  }
  await chat.save(index);
  chat.running = null;
  chat.announce("turns");
  loadModels(false);
}

/** Whether it leaves no room for even the shortest message. */
async function isSystemTooLong({ fields: { settings } }, model) {
  if (!settings.system) return false;
  const messages = [{ role: "system", content: settings.system }, { role: "user", content: "" }];
  const count = await api.countTokens({ model, messages }).catch(({ reason }) => (reason === TOO_LONG ? Infinity : 0));
  return count >= 0.95 * (modelFor(settings)?.max_input_tokens ?? Infinity);
}

async function stream(chat, turn, signal, hasForgotten) {
  const last = chat.turns.length - 1;
  for (;;) {
    try {
      for await (const chunk of api.chat(requestFor(chat, turn), chat.id, signal)) {
        add(turn.reply, chunk);
        chat.announce("reply");
      }
      return;
    } catch (error) {
      // Once the user has let old turns go, more may follow without asking.
      if (error.reason !== TOO_LONG || !(turn.skips || hasForgotten) || turn.skips === last) throw error;
      turn.skips = skipMore(turn.skips, last);
      chat.announce("turns");
    }
  }
}

/** A setting that is empty is left out, so the model's own default applies. */
function requestFor({ turns, fields }, { skips, reply }) {
  const { system, model: _, trace = true, ...sampling } = fields.settings;
  const messages = turns.slice(skips).filter((turn) => !isUnsent(turn)).flatMap(messagesOf);
  if (system) messages.unshift({ role: "system", content: system });
  return { model: reply.model, messages, trace, ...sampling };
}

export function messagesOf({ text, images, reply }) {
  const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...pictures, { type: "text", text }] : text;
  const answer = reply.answer ? [{ role: "assistant", content: reply.answer }] : [];
  return [{ role: "user", content }, ...answer];
}

function add(reply, { choices: [choice], usage, timings, prompt_progress }) {
  if (prompt_progress) reply.progress = prompt_progress;
  if (usage) reply.totals = { ...timings, tokens: usage.completion_tokens };
  if (choice?.trace) reply.rounds.push(choice.trace);
  reply.thinking += choice?.delta?.reasoning_content ?? "";
  reply.answer += choice?.delta?.content ?? "";
  reply.end = choice?.finish_reason ?? reply.end;
}

/** What went wrong, and what to do. A question `isAlone` if no earlier turn was in its prompt. */
export function explain({ reason, message }, isAlone) {
  if (reason === TOO_LONG && isAlone) return "This message is too long for the model. Shorten it.";
  const known = {
    [TOO_LONG]: "This chat has grown longer than the model can read at once.",
    [SYSTEM_TOO_LONG]: "The system prompt is too long for the model. Shorten it, under Settings.",
    unreachable: "The server cannot be reached. Check that “quickset serve” is running, then retry.",
    invalid_api_key: "The server needs its API key. Retry, and enter it.",
  };
  return known[reason] ?? `The server could not answer: ${message}.`;
}
