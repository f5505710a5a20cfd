// Requests to the server. Paths are relative, so a proxy may serve the page under a prefix.

import { $ } from "./dom.js";

export async function modelName() {
  const { data } = await (await request("v1/models")).json();
  return data[0].id.split("/").findLast(Boolean);
}

/** The chunks of a streamed chat completion. */
export async function* chat(fields, session, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const headers = { "Content-Type": "application/json", "X-Session-Id": session };
  const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the reply was complete");
}

async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error instanceof TypeError ? new Error("the server cannot be reached") : error;
    });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey(key !== null))) continue;
    const body = await response.json().catch(() => null); // a proxy's refusal is not JSON
    throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
  }
}

/** Whether the user gave one. */
async function askForKey(wasWrong) {
  const dialog = $("#unlock");
  $(".error", dialog).hidden = !wasWrong;
  $("input", dialog).value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue) sessionStorage.setItem("key", $("input", dialog).value.trim());
  return Boolean(dialog.returnValue);
}
