// Small helpers for the page's elements. Names are only ever set as text, never as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (text, onclick, properties) =>
  element("button", { type: "button", onclick, ...properties }, text);

// Hides the element if there is no text. The same text is left alone, or it would be read out again.
export function write(target, text) {
  if (target.textContent !== (text || "")) target.textContent = text || "";
  target.hidden = !text;
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// The isolates keep a name in Arabic or Hebrew from turning the sentence around it.
export const quoted = (name) => (/[\u0590-\u08ff\u202a-\u202e]/.test(name) ? `“\u2068${name}\u2069”` : `“${name}”`);

export const few = (texts) =>
  texts.slice(0, 3).join(", ") + (texts.length > 3 ? ` and ${texts.length - 3} more` : "");

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// crypto.randomUUID is not there on plain HTTP.
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(3)), (each) => each.toString(36)).join("");

export function pick(properties) {
  const input = element("input", { type: "file", accept: "image/*", hidden: true });
  for (const [name, value] of Object.entries(properties)) input.setAttribute(name, value);
  document.body.append(input); // Safari drops the choice of an input that is in no page
  return new Promise((resolve) => {
    input.onchange = input.oncancel = () => {
      resolve([...input.files]);
      input.remove();
    };
    input.click();
  });
}

// For a moment no button takes a tap, or the second half of a double tap would land on whatever
// the first has put under the finger.
let settling;
export function settle() {
  document.body.classList.add("settling");
  clearTimeout(settling);
  settling = setTimeout(() => document.body.classList.remove("settling"), 500);
}
