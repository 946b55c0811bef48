// What was taught and changed, newest first, and taking any of it back.

import { askToRelabel, bringBack, browserName, change, isOwn, takeBack, tellTakenBack, whose } from "./changes.js";
import { call, device, onChange, photosOf, version } from "./device.js";
import { ask } from "./dialog.js";
import { tell } from "./notices.js";
import { onShow, shown } from "./tabs.js";
import { $, button, counted, element, few, quoted, showList, when, write } from "./ui.js";

const [PAGE, MOST_CLASSES] = [50, 12];
let [count, turn] = [PAGE, 0];

const namesIn = (entry) => few(Object.keys(entry.classes).map(quoted));
const capital = (text) => text[0].toUpperCase() + text.slice(1);

// As a row says it, and as it follows "Undo".
function inWords(entry) {
  const names = namesIn(entry);
  const words = {
    task: [`taught ${names}`, `teaching ${names}`],
    forget: [`forgot ${names}`, `forgetting ${names}`],
    unlearn: [`took back photos of ${names}`, `taking back photos of ${names}`],
    restore: [`brought back ${names}`, `bringing back ${names}`],
    relabel: [`moved photos to ${names}`, `moving photos to ${names}`],
    region: ["changed the area", "changing the area"],
  };
  return (names || entry.kind === "region") && words[entry.kind] ? words[entry.kind] : [entry.summary ?? "taught something that was erased"];
}

async function load() {
  showUndo();
  if (shown !== "history") return;
  const [own, name] = [++turn, $("history-search").value];
  const found = device.known && (await call("history", { query: { count, name } }).catch(() => null));
  if (own !== turn) return;
  const entries = found?.entries ?? [];
  showList($("entries"), entries, { key: (entry) => entry.version, make: () => element("li", { tabIndex: -1 }), update });
  $("older").hidden = !found?.more;
  const none = !found ? "The history has not loaded." : name ? "Nothing has that in its name." : "Nothing has been taught yet.";
  write($("no-entries"), !entries.length && none);
}

function update(row, entry) {
  const content = JSON.stringify([entry, $("history-search").value]);
  if (row.content === content) return;
  row.content = content;
  const facts = [capital(when(entry.time)), isOwn(entry) ? "you" : entry.by, entry.device && `on ${entry.device}`, entry.id && `task ${entry.id}`];
  const parts = entry.kind === "task" ? taskParts(entry) : [changePart(entry)];
  row.replaceChildren(element("p", { className: "hint" }, facts.filter(Boolean).join(" · ")), ...parts);
}

function part(words, buttons, isGone) {
  const className = isGone ? "part gone" : "part";
  return element("div", { className }, element("p", { className: "about" }, ...words), element("div", { className: "actions" }, ...buttons));
}

const backButton = (what, names) => button("Bring back", () => bringBack(what, names), { ariaLabel: `Bring back ${names}` });

function changePart(entry) {
  const names = few(entry.forgotten.map(quoted));
  return part([capital(inWords(entry)[0])], [names && backButton({ change: entry.version }, names)]);
}

// A part for each class, those that the search names first.
function taskParts(entry) {
  const wanted = $("history-search").value.toLowerCase();
  const isWanted = ([name]) => name.toLowerCase().includes(wanted);
  const classes = Object.entries(entry.classes).sort((first, second) => isWanted(second) - isWanted(first));
  const parts = classes.slice(0, MOST_CLASSES).map(([name, photos]) => {
    const isGone = entry.forgotten.includes(name);
    const words = ["Taught ", element("bdi", {}, name), ` from ${counted(photos, "photo")}${isGone ? ", taken back since" : ""}`];
    if (isGone) return part(words, [backButton({ ids: [entry.id] }, few(entry.forgotten.map(quoted)))], true);
    return part(words, [
      button("Wrong name", () => askToRelabel(entry.id, name), { className: "quiet", ariaLabel: `Wrong name: ${name}` }),
      button("Take back", () => askToTakeBack(entry, name, photos), { className: "quiet danger", ariaLabel: `Take back ${name}` }),
    ]);
  });
  const rest = classes.length - MOST_CLASSES;
  if (rest > 0) parts.push(part([`And ${rest} more. Search for one to change it.`], []));
  return classes.length ? parts : [changePart(entry)];
}

async function askToTakeBack(entry, name, photos) {
  const [seen, question] = [version(), `Take back ${counted(photos, "photo")} of ${quoted(name)}?`];
  const detail = `${whose(entry)} It can be brought back.`;
  if (await ask(question, [["Take back", true]], { detail, danger: true })) await takeBack(entry.id, name, seen);
}

function lastChange() {
  const entry = device.known?.undo && device.history.find((each) => each.version === version());
  return entry && { entry, doing: inWords(entry)[1] ?? device.known.undo };
}

function showUndo() {
  const last = lastChange();
  $("undo").hidden = !(last && ["known", "history"].includes(shown));
  if (last) $("undo").ariaLabel = $("undo").title = `Undo ${last.doing}`;
}

$("undo").onclick = async () => {
  const [{ entry, doing }, { known }] = [lastChange(), device];
  const losses = Object.entries(known.undo_images).map(([name, photos]) =>
    photos === photosOf(name)
      ? `${quoted(name)} with its ${counted(photos, "photo")}`
      : `${photos} of the ${photosOf(name)} photos of ${quoted(name)}`,
  );
  const detail = `${whose(entry)}${losses.length ? ` It will forget ${few(losses)}.` : ""}`;
  if (!(await ask(`Undo ${doing}?`, [["Undo", true]], { detail, danger: true }))) return;
  await change("undo", {}, { doing: `Undoing ${doing}`, seen: known.version });
  if (entry.id) tellTakenBack(`Took back ${doing}.`, { ids: [entry.id] }, namesIn(entry));
  else tell({ kind: "good", text: `Took back ${doing}.` });
};

Object.assign($("signature"), { value: localStorage.signature ?? "", placeholder: browserName() });
$("signature").oninput = ({ target }) => (localStorage.signature = target.value.trim());
$("history-search").oninput = () => {
  count = PAGE;
  return load();
};
$("older").onclick = () => {
  count += PAGE;
  return load();
};
onChange(load);
onShow(load);
