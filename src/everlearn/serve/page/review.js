// What the chosen sensor has seen lately, in groups that one tap names.
// A tap teaches just the pictures that are shown, so the groups hold still while someone is at them.

import { call, chosenSensor, device, events, onChange, refresh, version } from "./device.js";
import { askName } from "./names.js";
import { keptPicture } from "./pictures.js";
import { onShow, shown } from "./tabs.js";
import * as tasks from "./tasks.js";
import { $, button, copyOf, counted, element, percent, quoted, settle, showList, when, write } from "./ui.js";

const STILL_MS = 8000;
const SURE = 0.7;
const strays = new Set(); // the ids of pictures that were taken out of their groups
let [groups, loadedFor, isLoading, touched] = [[], {}, false, -Infinity];

function isInUse() {
  const isPointedAt = matchMedia("(hover: hover)").matches && $("groups").matches(":hover");
  return groups.length > 0 && (isPointedAt || document.querySelector("dialog[open]") || performance.now() - touched < STILL_MS);
}

async function load({ anyway = false } = {}) {
  const { to_review, last_seen } = chosenSensor() ?? {};
  const wanted = { sensor: device.sensor, version: version(), to_review, last_seen };
  if (wanted.sensor !== loadedFor.sensor) [groups, loadedFor] = [[], {}];
  const isStale = JSON.stringify(wanted) !== JSON.stringify(loadedFor);
  if (shown === "review" && (isStale || anyway) && !isLoading && (anyway || !isInUse())) {
    isLoading = true;
    const found = await call("review").catch(() => null);
    isLoading = false;
    if (found && wanted.sensor === device.sensor) {
      if (groups.length && JSON.stringify(found) !== JSON.stringify(groups)) settle();
      [groups, loadedFor] = [found, wanted];
    }
  }
  show();
}

function show() {
  const busy = tasks.picturesUnderWay();
  const left = groups
    .map((group) => ({ ...group, key: group.pictures[0].id, pictures: group.pictures.filter(({ id }) => !busy.has(id)) }))
    .filter(({ pictures }) => pictures.length);
  showList($("groups"), left, { key: ({ key }) => key, make: () => copyOf("group"), update });
  $("newer").hidden = !isInUse() || !(chosenSensor()?.last_seen > loadedFor.last_seen);
  const hint = left.length
    ? "Tap any picture that does not belong, then say what the rest are. The doubtful come first."
    : chosenSensor()?.class_count
      ? "Nothing to review. A picture appears here whenever the answer changes."
      : "Nothing to review yet. Teach the sensor something under Live first.";
  write($("review-hint"), hint);
}

function update(card, { pictures, unknown, top, recurring }) {
  const part = (name) => card.querySelector(name);
  const [guess] = top;
  const doubt = guess.score < SURE ? "Perhaps" : "Probably";
  write(part("h2"), unknown ? "Unknown" : `${doubt} ${quoted(guess.label)}`);
  const score = chosenSensor()?.class_count > 1 ? `${percent(guess.score)} sure` : "The only thing taught";
  const sureness = unknown ? `The nearest is ${quoted(guess.label)}` : score;
  write(part(".when"), `${sureness} · last seen ${when(pictures[pictures.length - 1].time)}`);
  write(part(".recurring"), recurring && `This keeps coming: ${pictures.length} times so far. Give it a name.`);
  showList(part(".pictures"), pictures, {
    key: ({ id }) => id,
    make: newPicture,
    update: (item, { id }) => (item.firstChild.ariaPressed = !strays.has(id)),
  });

  const ids = pictures.map(({ id }) => id).filter((id) => !strays.has(id));
  const other = ["other", unknown ? "Name it…" : "Something else…", () => nameAnother(ids)];
  const guesses = top.map(({ label }, at) => [`as ${label}`, `${at || unknown ? "It is" : "Yes,"} ${quoted(label)}`, () => teach(ids, label, loadedFor.version)]);
  const choices = [...(unknown ? [other, ...guesses] : [...guesses, other]), ["dismiss", "Dismiss", () => dismiss(ids)]];
  showList(part(".choices"), choices, {
    key: ([key]) => key,
    make: () => button(""),
    update(choice, [key, text, onclick]) {
      write(choice, text);
      const className = key === choices[0][0] ? "main" : key === "dismiss" ? "quiet" : "";
      Object.assign(choice, { onclick, className, disabled: !ids.length });
    },
  });
}

function newPicture({ id, time }) {
  const toggle = () => {
    if (!strays.delete(id)) strays.add(id);
    show();
  };
  const title = `Seen ${when(time)}`;
  return element("li", {}, button(keptPicture(id, device.sensor), toggle, { title, ariaLabel: title }));
}

// What was taken out stays, to be named by itself.
function leave(ids) {
  for (const group of groups.filter(({ pictures }) => pictures.some(({ id }) => ids.includes(id)))) {
    group.pictures = group.pictures.filter(({ id }) => !ids.includes(id));
    for (const { id } of group.pictures) strays.delete(id);
  }
  groups = groups.filter(({ pictures }) => pictures.length);
}

async function teach(ids, name, seen) {
  const ended = tasks.teachPictures(ids, name, seen);
  leave(ids);
  show();
  if (!(await ended)) await load({ anyway: true });
}

async function nameAnother(ids) {
  const seen = version();
  const name = await askName("What is it?", `Teach ${counted(ids.length, "picture")}`);
  if (name) await teach(ids, name, seen);
}

async function dismiss(ids) {
  await call("dismiss", { json: { pictures: ids } });
  leave(ids);
  await refresh();
}

for (const use of ["pointerdown", "keydown"]) $("groups").addEventListener(use, () => (touched = performance.now()));
$("newer").onclick = () => load({ anyway: true });
events.addEventListener("sensors", () => load());
onChange(() => load());
onShow(() => load({ anyway: true }));
