// Small helpers for the page's elements. Names are only ever set as text, never as HTML.

export const $ = (id) => document.getElementById(id);
export const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (text, onclick, properties) =>
  element("button", { type: "button", onclick, ...properties }, text);

// Hides the element if there is no text. The same text is left alone, or it would be read out again.
export function write(target, text) {
  if (target.textContent !== (text || "")) target.textContent = text || "";
  target.hidden = !text;
}

// Makes a list show these items. A row stays for as long as its key does, and with it the focus.
export function showList(list, items, { key, make, update }) {
  const rows = new Map([...list.children].map((row) => [row.key, row]));
  const wanted = items.map((item) => rows.get(key(item)) ?? Object.assign(make(item), { key: key(item) }));
  const focused = [...rows.values()].find((row) => row.contains(document.activeElement));
  const place = [...rows.values()].indexOf(focused);
  const staying = new Set(wanted);
  for (const row of rows.values()) if (!staying.has(row)) row.remove();
  // The others move around the focused row, which would lose the focus if it were moved itself.
  let next = list.firstChild;
  for (const row of wanted) {
    if (row === next || row === focused) next = row.nextSibling;
    else list.insertBefore(row, next);
  }
  wanted.forEach((row, at) => update?.(row, items[at]));
  if (focused && !staying.has(focused)) {
    const heir = wanted[Math.min(place, wanted.length - 1)];
    (heir?.querySelector("button:enabled") ?? heir)?.focus({ preventScroll: true });
  }
}

// When the control that has the focus goes, the focus stays in the nearest part around it.
export function keepFocus() {
  let around = [];
  addEventListener("focusin", (event) => (around = event.composedPath()));
  const isUsable = (each) => each.getClientRects?.().length && !each.disabled && !each.closest("[inert]");
  new MutationObserver(() => {
    const [control] = around;
    if (!control || isUsable(control) || ![control, document.body].includes(document.activeElement)) return;
    around.find((each) => isUsable(each) && each.hasAttribute("tabindex"))?.focus({ preventScroll: true });
  }).observe(document.body, { subtree: true, childList: true, attributeFilter: ["hidden", "disabled", "inert"] });
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.floor(Math.min(100 * share, 99))}%`;

// The isolates keep a name in Arabic or Hebrew from turning the sentence around it.
export const quoted = (name) => (/[\u0590-\u08ff\u202a-\u202e]/.test(name) ? `“\u2068${name}\u2069”` : `“${name}”`);

export const few = (texts) =>
  texts.slice(0, 3).join(", ") + (texts.length > 3 ? ` and ${texts.length - 3} more` : "");

export function when(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const clock = date.toLocaleString(undefined, { timeStyle: "short", ...(!isToday && { dateStyle: "medium" }) });
  return isToday ? `today at ${clock}` : clock;
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// crypto.randomUUID is not there on plain HTTP.
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(3)), (each) => each.toString(36)).join("");

// For a moment no button takes a tap, or the second half of a double tap would land on whatever
// the first has put under the finger.
let settling;
export function settle() {
  document.body.classList.add("settling");
  clearTimeout(settling);
  settling = setTimeout(() => document.body.classList.remove("settling"), 500);
}
