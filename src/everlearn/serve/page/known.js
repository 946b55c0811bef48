// The list of classes, worst first: how each is doing, and renaming, joining and forgetting.

import { adviceFor } from "./advice.js";
import { change, tellTakenBack } from "./changes.js";
import { chosenSensor, device, onChange, photosOf, version } from "./device.js";
import { ask } from "./dialog.js";
import { matching, spellingOf } from "./names.js";
import { tell } from "./notices.js";
import { addPhotosOf } from "./teach.js";
import { $, copyOf, counted, percent, quoted, showList, write } from "./ui.js";

const MOST_LISTED = 300;
const WORTH_TELLING = 0.02; // a class is taken for another at least this often
let current = null; // the row that Tab reaches. Arrows reach the others

// One with too few photos for an estimate is the least to be relied on.
const standing = (name) => Math.floor(100 * (device.accuracy.get(name)?.accuracy ?? (photosOf(name) < 2 ? -1 : 2)));

function show() {
  const { known, connection } = device;
  const all = known?.classes ?? [];
  const names = matching($("search").value).sort((first, second) => standing(first) - standing(second));
  $("search").hidden = !all.length;
  const hint = `${counted(all.length, "thing")}, with how often each should be named rightly. The worst come first.`;
  write($("known-hint"), all.length && hint);
  const states = [
    [!known, connection === "opening" || connection === "open" ? "Loading…" : "The list has not loaded."],
    [!all.length, "Nothing has been taught yet."],
    [!names.length, "No name has that in it."],
    [names.length > MOST_LISTED, `These are the first ${MOST_LISTED}. Search to find the others.`],
  ];
  write($("listing"), states.find(([holds]) => holds)?.[1]);
  showList($("classes"), names.slice(0, MOST_LISTED), { key: (name) => name, make: newRow, update });
  if (!current?.isConnected) makeCurrent($("classes").firstChild);
}

function newRow(name) {
  const row = copyOf("class");
  row.querySelector("bdi").textContent = name;
  for (const [part, verb, act] of [[".add", "Add photos of", addPhotosOf], [".rename", "Rename", rename], [".forget", "Forget", forget]])
    Object.assign(row.querySelector(part), { onclick: () => act(name), ariaLabel: `${verb} ${name}`, tabIndex: -1 });
  row.addEventListener("focusin", () => makeCurrent(row));
  return row;
}

function update(row, name) {
  const estimate = device.accuracy.get(name);
  const { taken_for, share = 0 } = estimate ?? {};
  const mistaken = share >= WORTH_TELLING && `taken for ${quoted(taken_for)} ${percent(share)} of the time`;
  write(row.querySelector(".facts"), [counted(photosOf(name), "photo"), mistaken].filter(Boolean).join(" · "));
  write(row.querySelector(".advice"), adviceFor(photosOf(name), estimate).join(" "));
  Object.assign(row.querySelector("meter"), { hidden: !estimate, value: estimate?.accuracy ?? 0 });
  write(row.querySelector(".accuracy span"), estimate ? percent(estimate.accuracy) : "No estimate yet");
}

function makeCurrent(row) {
  for (const each of current?.querySelectorAll("button") ?? []) each.tabIndex = -1;
  for (const each of row?.querySelectorAll("button") ?? []) each.tabIndex = 0;
  current = row;
}

const dependants = (name) =>
  chosenSensor()?.on === name ? `Home Assistant goes by this name, and gets no answer while nothing is called ${quoted(name)}.` : "";

async function rename(old) {
  const seen = version();
  const asked = await ask(`A new name for ${quoted(old)}`, [["Rename"]], {
    typed: old,
    detail: dependants(old),
    accept: (typed) => (typed === old ? { name: old } : renaming(old, typed)),
  });
  if (!asked || asked.name === old) return;
  const { name, merge } = asked;
  await change("rename", { old, new: name, merge }, { doing: `Renaming ${quoted(old)}`, about: `${old} to ${name}`, seen });
  tell({ kind: "good", text: `${merge ? `${quoted(old)} is now part of` : "It is now"} ${quoted(name)}.` });
  const isListed = () => [...$("classes").children].find(({ key }) => key === name);
  if (!isListed()) $("search").value = name;
  show();
  if ($("known").contains(document.activeElement)) isListed()?.querySelector(".rename").focus();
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
  const seen = version();
  const detail = `What it learned from ${counted(photosOf(name), "photo")} goes. History can bring it back. ${dependants(name)}`;
  if (!(await ask(`Forget ${quoted(name)}?`, [["Forget", true]], { detail, danger: true }))) return;
  const made = await change("forget", { classes: [name] }, { doing: `Forgetting ${quoted(name)}`, about: name, seen });
  tellTakenBack(`Forgot ${quoted(name)}.`, { change: made }, quoted(name));
}

$("classes").onkeydown = (event) => {
  const { firstChild, lastChild } = $("classes");
  const rowFor = { ArrowUp: current.previousSibling, ArrowDown: current.nextSibling, Home: firstChild, End: lastChild };
  if (!(event.key in rowFor)) return;
  event.preventDefault();
  rowFor[event.key]?.querySelector(`.${event.target.classList[0] ?? "add"}`).focus();
};
$("search").oninput = show;
onChange(show);
show();
