// The page: shows the chat that the address names, and follows its changes.

import { Chat, changes, chats, newId, newestFirst } from "./chats.js";
import { showDraft } from "./composer.js";
import { $, singleClick } from "./dom.js";
import { download, showList } from "./list.js";
import { loadModels, showSettings } from "./settings.js";
import { showLastReply, showTurns } from "./turns.js";

let current = null;

function open() {
  if (location.hash.length < 2) history.replaceState(null, "", `#${newId()}`);
  const id = location.hash.slice(1);
  const settings = (current ?? newestFirst()[0])?.fields.settings ?? {};
  current = chats.get(id) ?? new Chat(id, { settings });
  showFields();
}

function showFields() {
  if (!chats.has(current.id)) return location.replace(`#${newId()}`); // it was deleted
  current.load();
  showList(current);
  showSettings(current);
  showTurns(current); // which of them the model sees depends on the settings
  showDraft(current);
  document.title = current.fields.title ? `${current.fields.title} · Quickset` : "Quickset";
  $("#unsaved").hidden = !current.trouble;
  $("#unsaved span").textContent = current.trouble ? whyUnsaved(current.trouble) : "";
}

function whyUnsaved({ name, message }) {
  const causes = {
    QuotaExceededError: "the browser's storage is full. Delete other chats to make room",
    VersionError: "a newer Quickset has stored its chats in this browser",
  };
  return `This chat is not saved: ${causes[name] ?? `the browser's storage failed (${message})`}.`;
}

const whenCurrent = (kind, show) =>
  changes.addEventListener(kind, ({ detail }) => detail === current && show());

changes.addEventListener("fields", () => current && showFields());
whenCurrent("reply", showLastReply);
whenCurrent("fork", () => history.replaceState(null, "", `#${current.id}`));
whenCurrent("turns", () => {
  showTurns(current);
  showDraft(current);
});

$("#unsaved button").onclick = () => download(current);
$("#new").onclick = singleClick(() => {
  if (current.name) location.hash = newId();
  $("#message").focus();
});
addEventListener("hashchange", open);

const typedEarly = $("#message").value;
open();
if (typedEarly) current.change({ draft: current.fields.draft + typedEarly });
loadModels(true);
