// The conversation: sending, stopping and starting again.

import { chat, modelName } from "./api.js";
import { $, html } from "./dom.js";
import { Reply } from "./reply.js";
import { dismiss } from "./round.js";

const settings = $("#settings");
const composer = $("#composer");
const input = composer.elements.message;
let conversation = newConversation();
let running = null; // the AbortController of the reply under way
let follows = true; // whether the view stays at the bottom

function newConversation() {
  return { session: crypto.getRandomValues(new Uint32Array(2)).join("-"), messages: [] };
}

/** An empty field is left out, so the model's own default applies. */
function requestFor(messages) {
  const { system, trace } = settings.elements;
  const numbers = [...settings.elements].filter((field) => field.type === "number" && field.value);
  return {
    messages: system.value ? [{ role: "system", content: system.value }, ...messages] : messages,
    trace: trace.checked,
    ...Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
  };
}

async function send(content) {
  const { session, messages } = conversation;
  const question = { role: "user", content };
  const reply = new Reply();
  $("#turns").append(html("p", { class: "question" }, content), reply.element);
  follows = true;
  setRunning(new AbortController());
  try {
    const chunks = chat(requestFor([...messages, question]), session, running.signal);
    for await (const chunk of chunks) reply.add(chunk);
  } catch (error) {
    if (running.signal.aborted) reply.note("Stopped.");
    else reply.note(`Error: ${error.message}`, "error");
  }
  reply.finish();
  setRunning(null);
  // A question without an answer stays out of the history, or one that is too long would block it.
  if (reply.answer.text) messages.push(question, { role: "assistant", content: reply.answer.text });
  else if (messages === conversation.messages) input.value ||= content;
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
}

composer.onsubmit = (event) => {
  event.preventDefault();
  const content = input.value;
  if (running || !content.trim()) return;
  if (!settings.checkValidity()) {
    settings.togglePopover(true);
    settings.reportValidity();
    return;
  }
  input.value = "";
  dismiss();
  send(content);
};

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
};

$("#stop").onclick = () => running.abort();

$("#clear").onclick = () => {
  running?.abort();
  conversation = newConversation();
  $("#turns").replaceChildren();
  dismiss();
  input.focus();
};

const view = $("main");
let lastTop = 0;
view.onscroll = () => {
  const isAtBottom = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
  follows = isAtBottom || (follows && view.scrollTop >= lastTop);
  lastTop = view.scrollTop;
};
const resizes = new ResizeObserver(() => follows && view.scrollTo(0, view.scrollHeight));
for (const element of [view, $("#turns")]) resizes.observe(element);

$("#model").textContent = await modelName().catch((error) => error.message);
