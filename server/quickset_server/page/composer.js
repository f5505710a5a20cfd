// The message box: a chat's draft with its pictures, and the button that sends or stops.

import { ask, isUnsent, skipsFor } from "./ask.js";
import { $, button, html, isTouch, notify, singleClick } from "./dom.js";
import { areSettingsValid, modelFor } from "./settings.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const [MAX_BYTES, MAX_SIDE] = [1 << 20, 2048]; // every later request carries a picture again
const [input, action, files] = [$("#message"), $("#send"), $("#files")];
let chat = null;
let pictured = null; // the images on show
let attaching = Promise.resolve(); // until the pictures that were given have been read

export function showDraft(shown) {
  chat = shown;
  const { draft, images, settings } = chat.fields;
  if (input.value !== draft) input.value = draft;
  action.textContent = chat.running ? "Stop" : "Send";
  const isBlind = modelFor(settings)?.input_modalities?.includes("image") !== true;
  const hasEarlier = chat.turns.slice(skipsFor(chat.turns, settings)).some((turn) => turn.images.length && !isUnsent(turn));
  $("#blind").hidden = !(isBlind && modelFor(settings) && (images.length || hasEarlier));
  $("#blind").textContent = images.length
    ? "This model cannot see pictures. Remove them, or choose a model that can."
    : "This model cannot see the pictures in this chat. Choose one that can, to ask about them.";
  if (pictured !== images) $("#pictures").replaceChildren(...(pictured = images).map(thumbnail));
}

function thumbnail(src, index) {
  const remove = () => {
    chat.change({ images: chat.fields.images.toSpliced(index, 1) });
    if (!isTouch()) input.focus();
  };
  return button(html("img", { src, alt: "" }), remove, { "aria-label": "Remove the picture" });
}

/** Enter sends, and Shift-Enter begins a new line. On a phone Enter does, and the button sends. */
export const onEnter = (send) => (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (event.keyCode === 229 || (isTouch() && !event.ctrlKey && !event.metaKey)) return; // 229: Safari's IME
  event.preventDefault();
  send();
};

async function send() {
  const to = chat;
  await Promise.all([to.load(), attaching]);
  const { draft: text, images } = to.fields;
  if (to.running || !(text.trim() || images.length) || !areSettingsValid()) return;
  const last = to.turns.at(-1);
  const isRepeat = last && isUnsent(last) && last.text === text && `${last.images}` === `${images}`;
  ask(to, to.turns.length - (isRepeat ? 1 : 0), { text, images });
  to.change({ draft: "", images: [] });
}

function attach(list) {
  const [to, given] = [chat, [...list]];
  attaching = attaching.then(() => addPictures(to, given));
}

async function addPictures(to, given) {
  for (const file of given) {
    try {
      const url = await dataUrl(file);
      to.change({ images: [...to.fields.images, url] });
    } catch {
      notify(`${file.name} is not a picture that this browser can read.`);
    }
  }
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (TYPES.includes(file.type) && file.size <= MAX_BYTES) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }));
    return reader.result;
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = html("canvas", { width, height }).getContext("2d");
  context.fillStyle = "white"; // JPEG has no transparency
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", 0.9);
}

input.oninput = () => chat.change({ draft: input.value });
input.onkeydown = onEnter(send);
action.onmousedown = (event) => event.preventDefault(); // the focus stays in the box
action.onclick = singleClick(() => {
  if (chat.running) chat.running.abort();
  else send();
  if (!isTouch()) input.focus(); // there that would raise a keyboard
});

$("#attach").onclick = () => files.click();
files.onchange = () => {
  attach(files.files);
  files.value = "";
  if (!isTouch()) input.focus(); // or Enter would open the chooser again
};
input.onpaste = (event) => {
  // Cells or paragraphs from an office program come with a picture of themselves.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
};
document.ondragover = (event) => !event.dataTransfer.types.includes("Files");
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};
