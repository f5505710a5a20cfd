// Requests to the server. Paths are relative, so a proxy may serve the page under a prefix.

import { $, confirmed } from "./dom.js";

/** Fires "key" when the user has given one. */
export const access = new EventTarget();
let asking = null; // requests that are refused together share one dialog

const failure = (code, message) => Object.assign(new Error(message), { reason: code });
const unreachable = () => failure("unreachable", "the server cannot be reached");

export async function models(mayAsk) {
  return (await (await request("v1/models", {}, mayAsk)).json()).data;
}

export async function markdown(text) {
  return (await request("page/markdown", post({ text }), false)).json();
}

export async function countTokens(fields) {
  const response = await request("v1/chat/completions/input_tokens", post(fields), false);
  return (await response.json()).input_tokens;
}

/** The chunks of a streamed chat completion. */
export async function* chat(fields, session, signal) {
  const streamed = { stream: true, stream_options: { include_usage: true }, return_progress: true };
  const options = post({ ...fields, ...streamed }, { "X-Session-Id": session });
  const response = await request("v1/chat/completions", { ...options, signal }, true);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw failure(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
  throw unreachable();
}

function post(body, headers) {
  headers = { "Content-Type": "application/json", ...headers };
  return { method: "POST", headers, body: JSON.stringify(body) };
}

async function request(path, options, mayAsk) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => null);
    if (!response) throw unreachable();
    if (response.ok) return response;
    if (response.status === 401 && mayAsk && (await (asking ??= askForKey(key !== null)))) continue;
    const { error } = await response.json().catch(() => ({})); // a proxy's refusal is not JSON
    const code = response.status === 413 ? "context_length_exceeded" : error?.code;
    throw failure(code, error?.message ?? `the server answered ${response.status}`);
  }
}

/** Whether the user gave one. */
async function askForKey(wasWrong) {
  const dialog = $("#unlock");
  $(".error", dialog).hidden = !wasWrong;
  $("input", dialog).value = "";
  sessionStorage.removeItem("key");
  const isGiven = await confirmed(dialog);
  asking = null;
  if (!isGiven) return false;
  sessionStorage.setItem("key", $("input", dialog).value.trim());
  access.dispatchEvent(new Event("key"));
  return true;
}
