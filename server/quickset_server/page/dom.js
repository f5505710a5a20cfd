// Strings only ever become text nodes, so nothing that the model writes can be markup.

export const $ = (selector, parent = document) => parent.querySelector(selector);

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const mathml = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/1998/Math/MathML", tag), attributes, children);

/** Whether this is a touch screen, whose keyboard rises on the screen and has no Shift-Enter. */
export const isTouch = () => matchMedia("(pointer: coarse)").matches;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

/** The second click of a double click would land on whatever the first one put there. */
export const singleClick = (action) => (event) => void (event.detail > 1 || action(event));

export function button(label, action, attributes = {}) {
  const element = html("button", { type: "button", ...attributes }, label);
  element.onclick = singleClick(action);
  return element;
}

export function copyButton(text, attributes) {
  let timer;
  const element = button("Copy", copy, attributes);
  async function copy() {
    element.textContent = await toClipboard(text()).then(() => "Copied", () => "Not copied");
    clearTimeout(timer);
    timer = setTimeout(() => (element.textContent = "Copy"), 1500);
  }
  return element;
}

async function toClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP beyond localhost, there is only the older way.
  document.oncopy = (event) => (event.clipboardData.setData("text/plain", text), false);
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  if (!isCopied) throw new Error("the browser refused");
}

/** Shows a dialog, and says whether the user went ahead. */
export async function confirmed(dialog) {
  dialog.returnValue = "";
  $(".cancel", dialog).onclick = () => dialog.close();
  dialog.showModal(); // which gives the focus back when it closes
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return Boolean(dialog.returnValue);
}

/** A line above the message box, until it is closed or the next question is asked. */
export function notify(text) {
  $("#notice span").textContent = text;
  $("#notice").hidden = !text;
}

$("#notice button").onclick = () => {
  notify("");
  if (!isTouch()) $("#message").focus();
};

export const count = (number, noun, plural = `${noun}s`) =>
  `${number} ${number === 1 ? noun : plural}`;
