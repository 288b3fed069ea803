// DOM helpers. Text is only ever set through text nodes, so users' names cannot become markup.

const TOAST_DURATION_MS = 8000;
const CLASS_COLOURS = ["#22e0ff", "#ffe033", "#ff7ae0", "#9dff4d", "#ffa733", "#b79bff", "#4dffc8", "#ffc2b3", "#7aa8ff"];

let toastTimer;

export const getElement = (id) => document.getElementById(id);
export const formatCount = (value) => Math.round(value).toLocaleString("en-US");
export const formatPlural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const getClassColour = (label) => CLASS_COLOURS[label % CLASS_COLOURS.length] ?? "#ffffff";

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function showToast(message) {
  const toast = getElement("toast");
  toast.textContent = message;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), TOAST_DURATION_MS);
}

/** Disable `button` until `promise` settles. */
export async function showBusy(button, promise) {
  button.disabled = true;
  button.ariaBusy = "true";
  await promise;
  button.disabled = false;
  button.ariaBusy = "false";
}
