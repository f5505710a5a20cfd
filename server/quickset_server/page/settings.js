// The settings form and the model picker, which show and change the settings of one chat.

import { access, models } from "./api.js";
import { $, html } from "./dom.js";

const form = $("#settings");
const [picker, status] = [$("#model"), $("#status")];
let cards = [];
let chat = null;

export const shortName = (id) => id.split("/").findLast(Boolean);

/** The chosen one's card, or the first if the server no longer has it. */
export const modelFor = ({ model }) => cards.find(({ id }) => id === model) ?? cards[0];

export async function loadModels(mayAsk) {
  try {
    const before = JSON.stringify(cards.map(({ id }) => id));
    cards = (await models(mayAsk)).filter(({ kind = "language" }) => kind === "language");
    if (before !== JSON.stringify(cards.map(({ id }) => id))) {
      picker.replaceChildren(...cards.map(({ id }) => html("option", { value: id }, shortName(id))));
    }
    status.hidden = true;
  } catch ({ reason }) {
    status.textContent = reason === "invalid_api_key" ? "Enter the API key" : "Reconnect";
    status.hidden = false;
  }
  picker.hidden = !status.hidden;
  chat?.announce("fields");
}

export function showSettings(shown) {
  const { settings } = shown.fields;
  picker.value = modelFor(settings)?.id;
  if (shown === chat && JSON.stringify(settings) === JSON.stringify(read(settings))) return;
  chat = shown;
  for (const field of form.elements) {
    if (field.type === "checkbox") field.checked = settings[field.name] ?? true;
    else field.value = settings[field.name] ?? "";
  }
}

/** If they are not, the form opens and says why. */
export function areSettingsValid() {
  if (form.checkValidity()) return true;
  form.togglePopover(true);
  return form.reportValidity();
}

function read({ model }) {
  const value = (field) => ({ number: field.valueAsNumber, checkbox: field.checked })[field.type];
  const filled = [...form.elements].filter((field) => field.value);
  const entries = filled.map((field) => [field.name, value(field) ?? field.value]);
  return { ...Object.fromEntries(entries), model };
}

form.oninput = () => chat.change({ settings: read(chat.fields.settings) });
picker.onchange = () => chat.change({ settings: read({ model: picker.value }) });
status.onclick = () => loadModels(true);
access.addEventListener("key", () => loadModels(false));
