// Choosing a class's name, so that a slip of the finger does not make a second class.

import { call, device } from "./device.js";
import { ask } from "./dialog.js";
import { quoted } from "./ui.js";

const MOST_SUGGESTED = 6;
const collator = new Intl.Collator(undefined, { numeric: true });
const plain = (text) => text.normalize("NFKD").replace(/[\p{M}\p{Pd}\s_]/gu, "").toLowerCase();

export function matching(text) {
  const wanted = plain(text);
  return (device.known?.classes ?? []).filter((name) => plain(name).includes(wanted)).sort(collator.compare);
}

export const suggestions = (text) => matching(text).slice(0, MOST_SUGGESTED);

// Only the device says which spellings are the same name.
export const spellingOf = (name) => call("spelling", { query: { name } });

// Resolves to the class that the user means by this, or to null if they think better of it.
export async function meant(typed) {
  const { name, same, near } = await spellingOf(typed);
  if (same) return same;
  if (!near.length) return name;
  return ask(
    `Did you mean ${quoted(near[0])}?`,
    [...near.map((each) => [`It is ${quoted(each)}`, each]), [`Add ${quoted(name)} as new`, name]],
    { detail: `${quoted(name)} has not been taught yet, so it would be a new thing.` },
  );
}

// Resolves to a known name or a new one, or to null.
export const askName = (question, answer, options) =>
  ask(question, [[answer]], { typed: "", suggest: suggestions, accept: meant, ...options });
