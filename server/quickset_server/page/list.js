// The list of chats, where they are renamed, exported and deleted.

import { isUnsent, messagesOf } from "./ask.js";
import { newestFirst } from "./chats.js";
import { $, button, confirmed, html } from "./dom.js";
import { VERSION } from "./store.js";

const list = $("#chats");
let listed = "";

export function showList(current) {
  const named = newestFirst().filter((chat) => chat.name);
  const state = JSON.stringify([current.id, named.map((chat) => [chat.id, chat.name])]);
  if (state === listed) return;
  listed = state;
  const focused = list.contains(document.activeElement) && document.activeElement;
  $("ul", list).replaceChildren(...named.map((chat) => entry(chat, chat === current)));
  if (!focused) return;
  const twin = [...list.querySelectorAll("a, button")].find((one) => (one.hash ?? one.textContent) === (focused.hash ?? focused.textContent));
  (twin ?? $("#new")).focus();
}

function entry(chat, isCurrent) {
  const link = html("a", { href: `#${chat.id}`, "aria-current": isCurrent, dir: "auto" }, chat.name);
  link.onclick = () => void list.togglePopover(false);
  const actions = Object.entries({ Rename: rename, Export: download, Delete: erase });
  const buttons = actions.map(([label, action]) => button(label, () => action(chat)));
  return html("li", {}, link, isCurrent ? html("div", { class: "actions" }, buttons) : "");
}

async function rename(chat) {
  const input = $("#rename input");
  input.value = chat.name;
  input.select();
  if (await confirmed($("#rename"))) chat.change({ title: input.value.trim() });
}

async function erase(chat) {
  $("#erase q").textContent = chat.name;
  if (await confirmed($("#erase"))) chat.erase();
}

/** `messages` is ready for a request. `turns` has the rest: thinking, traces and what failed. */
export async function download(chat) {
  await chat.load();
  const { settings, draft, images } = chat.fields;
  const messages = chat.turns.filter((turn) => !isUnsent(turn)).flatMap(messagesOf);
  if (settings.system) messages.unshift({ role: "system", content: settings.system });
  const all = { version: VERSION, title: chat.name, messages, settings, draft, images, turns: chat.turns };
  const href = URL.createObjectURL(new Blob([JSON.stringify(all)], { type: "application/json" }));
  html("a", { href, download: `${chat.name || "chat"}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
