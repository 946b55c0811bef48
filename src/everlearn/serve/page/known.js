// The list of classes: how each is doing, and renaming, joining, forgetting and undoing.
// Each change carries the version that the user was looking at, and the device refuses a stale one.

import { change, device, onChange, photosOf, version } from "./device.js";
import { ask } from "./dialog.js";
import { matching, spellingOf } from "./names.js";
import { tell } from "./notices.js";
import { $, button, counted, element, few, quoted, write } from "./ui.js";

const [ENOUGH_PHOTOS, MOST_LISTED] = [10, 300];
const rows = new Map(); // by name. They are kept, and with them the focus and the place
let current = null; // the row that Tab reaches. Arrows reach the others

export function adviceFor(name, like = device.lookalikes.get(name)) {
  const count = photosOf(name);
  return [
    count > 0 && count < ENOUGH_PHOTOS && `Too few photos to rely on: add ${ENOUGH_PHOTOS - count} more.`,
    like && `It looks much like ${quoted(like)}: add photos that show the difference.`,
  ].filter(Boolean);
}

function show() {
  const { known, connection } = device;
  const [all, names] = [known?.classes ?? [], matching($("search").value)];
  $("count").textContent = all.length ? `(${all.length})` : "";
  $("search").hidden = !all.length;
  write($("undo"), known?.undo && `Undo ${lastChange(known)}`);
  const states = [
    [!known, connection === "opening" ? "Loading…" : "The list has not loaded."],
    [!all.length, "Nothing has been taught yet."],
    [!names.length, "No name has that in it."],
    [names.length > MOST_LISTED, `These are the first ${MOST_LISTED}. Search to find the others.`],
  ];
  write($("listing"), states.find(([holds]) => holds)?.[1]);
  list(names.slice(0, MOST_LISTED));
}

function list(names) {
  const [wanted, place] = [new Set(names), [...$("classes").children].indexOf(current)];
  const hadFocus = $("classes").contains(document.activeElement);
  for (const [name, row] of rows) if (!wanted.has(name)) rows.delete(name) && row.remove();
  let next = $("classes").firstChild;
  for (const name of names) {
    if (rows.has(name)) next = rows.get(name).nextSibling;
    else rows.set(name, $("classes").insertBefore(newRow(name), next));
    const [count, advice] = rows.get(name).querySelectorAll("small");
    write(count, counted(photosOf(name), "photo"));
    write(advice, adviceFor(name).join(" "));
  }
  if (!current?.isConnected) {
    choose(rows.get(names[Math.max(0, Math.min(place, names.length - 1))]));
    if (hadFocus) focusCurrent();
  }
}

function newRow(name) {
  const act = (text, on) => button(text, () => on(name), { ariaLabel: `${text} ${name}`, tabIndex: -1 });
  const label = element("span", {}, element("bdi", {}, name), element("small", { className: "hint" }));
  const advice = element("small", { className: "warning" });
  const row = element("li", {}, label, advice, act("Rename", rename), act("Forget", forget));
  row.addEventListener("focusin", () => choose(row));
  return row;
}

function choose(row) {
  for (const each of current?.querySelectorAll("button") ?? []) each.tabIndex = -1;
  for (const each of row?.querySelectorAll("button") ?? []) each.tabIndex = 0;
  current = row;
}

const focusCurrent = () => current?.querySelector("button").focus({ preventScroll: true });

function lastChange({ undo, undo_images }) {
  const taught = Object.keys(undo_images).map(quoted);
  return taught.length ? `teaching ${few(taught)}` : undo;
}

async function changed(path, seen, json, done) {
  try {
    tell({ good: done, about: await change(path, seen, json) });
  } finally {
    if (document.activeElement === document.body) focusCurrent(); // its button has gone
  }
}

async function rename(old) {
  let seen = version();
  const name = await ask(`A new name for ${quoted(old)}`, [["Rename"]], {
    typed: old,
    async accept(typed) {
      if (!photosOf(old)) throw new Error(`${quoted(old)} has been renamed or forgotten already.`);
      const asked = typed === old ? { name: old } : await renaming(old, typed);
      if (!asked || asked.name === old) return asked?.name;
      const done = asked.merge ? `${quoted(old)} is now part of` : "It is now";
      try {
        await changed("rename", seen, { old, new: asked.name, merge: asked.merge }, `${done} ${quoted(asked.name)}.`);
      } finally {
        seen = version(); // after a refusal, the user has been told
      }
      return asked.name;
    },
  });
  choose(rows.get(name) ?? current);
  if (name) current?.querySelector("button").focus();
}

// Resolves to the name that is meant and whether that joins two classes, or to null.
async function renaming(old, typed) {
  const { name, same, near } = await spellingOf(typed);
  const others = (same ? [same] : near).filter((each) => each !== old);
  if (!others.length) return { name };
  const joins = others.map((each) => [`Join it to ${quoted(each)}`, { name: each, merge: true }]);
  return ask(
    `${quoted(others[0])} is known already. Are they one thing?`,
    same ? joins : [...joins, [`No, call it ${quoted(name)}`, { name }]],
    { detail: `Joining gives it the ${counted(photosOf(old), "photo")} of ${quoted(old)}.` },
  );
}

async function forget(name) {
  const [seen, detail] = [version(), `What it learned from ${counted(photosOf(name), "photo")} goes.`];
  if (await ask(`Forget ${quoted(name)}?`, [["Forget", true]], { detail }))
    await changed("forget", seen, { classes: [name] }, `Forgot ${quoted(name)}. Undo brings it back.`);
}

$("undo").onclick = async () => {
  const { known } = device;
  const losses = Object.entries(known.undo_images).map(([name, count]) =>
    count === photosOf(name)
      ? `${quoted(name)} with its ${counted(count, "photo")}`
      : `${count} of the ${photosOf(name)} photos of ${quoted(name)}`,
  );
  const detail = losses.length ? `It will forget ${few(losses)}.` : "";
  if (await ask(`Undo ${lastChange(known)}?`, [["Undo", true]], { detail }))
    await changed("undo", known.version, {}, `Took back ${lastChange(known)}.`);
};

$("classes").onkeydown = (event) => {
  const { firstChild, lastChild } = $("classes");
  const rowFor = { ArrowUp: current.previousSibling, ArrowDown: current.nextSibling, Home: firstChild, End: lastChild };
  if (!(event.key in rowFor)) return;
  event.preventDefault();
  rowFor[event.key]?.children[[...current.children].indexOf(event.target)].focus();
};
$("search").oninput = show;
onChange(show);
show();
