// The list of classes, with renaming, forgetting and undoing.

import { call } from "./api.js";
import { $, ask, counted, element, tell } from "./ui.js";

let shown = "";
export let classes = [];

// Someone who types "apple" for "Apple" means the class that is there.
export function spelt(name) {
  const gist = (text) => text.normalize("NFKC").toLowerCase().replace(/[\s_-]/g, "");
  return classes.includes(name) ? name : (classes.find((each) => gist(each) === gist(name)) ?? name);
}

export async function refresh() {
  const known = await call("classes");
  if (JSON.stringify(known) === shown) return;
  shown = JSON.stringify(known);
  classes = known.classes;
  $("count").textContent = classes.length ? `(${classes.length})` : "";
  $("nothing").hidden = classes.length > 0;
  const sorted = [...classes].sort((first, second) => first.localeCompare(second));
  $("names").replaceChildren(...sorted.map((value) => element("option", { value })));
  $("classes").replaceChildren(...sorted.map((name) => row(name, known.images[name])));
  const change = known.undo?.replace(/^learning task \d+$/, "the last teaching");
  Object.assign($("undo"), { hidden: !change, textContent: `Undo ${change}` });
}

function row(name, images) {
  const photos = element("small", { className: "hint" }, counted(images, "photo"));
  const button = (text, act) =>
    element("button", { onclick: () => act(name), ariaLabel: `${text} ${name}` }, text);
  const label = element("span", {}, name, photos);
  return element("li", {}, label, button("Rename", rename), button("Forget", forget));
}

async function change(path, content, done) {
  await call(path, "POST", content);
  await refresh();
  tell(done);
}

async function rename(old) {
  const name = await ask(`A new name for “${old}”`, "Rename", { value: old });
  if (name && name !== old) await change("rename", { old, new: name }, `It is now “${name}”.`);
}

async function forget(name) {
  if (await ask(`Forget “${name}”?`, "Forget"))
    await change("forget", { classes: [name] }, `Forgot “${name}”. Undo brings it back.`);
}

$("undo").onclick = async () => {
  await refresh(); // another phone may have made a later change
  const question = `${$("undo").textContent}? This cannot be taken back.`;
  if (await ask(question, "Undo")) await change("undo", undefined, "Undone.");
};
