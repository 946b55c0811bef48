// Changes to a model that take no photos, and whose they are.
// Each carries the version that the person decided on. So the device refuses one that is stale,
// and one that got no answer can be sent again, until it is known whether it was made.

import { choose, device, insist, Locked, onChange, refresh, version } from "./device.js";
import { askName } from "./names.js";
import { clearOutcomes, tell, withdraw } from "./notices.js";
import { newId, pause, quoted, when } from "./ui.js";

const [SLOW_MS, RETRY_MS, MOST_REMEMBERED] = [700, 1000, 50];
// What this tab did, as { sensor, version, name, gone }. Only a task has a name.
const own = JSON.parse(sessionStorage.own ?? "[]");
let underWay = 0;

export function browserName() {
  const first = (names) => names.find((name) => navigator.userAgent.includes(name));
  const browser = first(["Firefox", "Edg", "Chrome", "Safari"])?.replace("Edg", "Edge") ?? "A browser";
  const system = first(["Android", "iPhone", "iPad", "Windows", "Mac", "Linux"]);
  return system ? `${browser} on ${system}` : browser;
}

export const signature = () => localStorage.signature || browserName();
export const isOwn = (entry) => own.some((each) => each.version === entry.version);

export function whose(entry) {
  if (isOwn(entry)) return `You did this ${when(entry.time)}.`;
  const who = entry.by ?? (entry.device ? `Somebody on ${entry.device}` : "Somebody else");
  return `This is not yours: ${who} did it ${when(entry.time)}.`;
}

export function remember(done) {
  own.push(done);
  own.splice(0, own.length - MOST_REMEMBERED);
  sessionStorage.own = JSON.stringify(own);
}

// `doing` says what is pending. The history's summary of the change would mention `about`.
// Resolves to the version that it made.
export async function change(kind, json, { doing, about, seen = version() }) {
  const { sensor } = device;
  const key = newId();
  const pending = (text) => tell({ key, kind: "pending", text });
  let unheard = false;

  function onSilence(error) {
    if (error instanceof Locked) return pending(`${doing} once you have entered the access token…`);
    unheard = true;
    pending(`${doing}… The device has not said yet whether that is done. This page keeps asking.`);
  }

  async function send() {
    try {
      const sent = { ...json, version: seen, by: signature() };
      return (await insist(kind, { sensor, json: sent }, onSilence)).version;
    } catch (error) {
      if (!unheard) throw error;
      if (error.passing) return pause(RETRY_MS).then(send);
      const made = versionMade(await insist("history", { sensor }), kind, seen, about);
      return made ?? Promise.reject(error);
    }
  }

  clearOutcomes();
  underWay += 1;
  const slow = setTimeout(() => pending(`${doing}…`), SLOW_MS);
  try {
    const made = await send();
    if (kind !== "undo") remember({ sensor, version: made });
    return made;
  } finally {
    clearTimeout(slow);
    await refresh({ whole: true });
    underWay -= 1;
    withdraw(key);
  }
}

// If a change was made though its answer was lost, it is the first one after the version `seen`.
function versionMade(history, kind, seen, about) {
  const entries = history.entries.filter(({ undone }) => !undone);
  const place = entries.findIndex((each) => each.version === seen);
  if (kind === "undo") return place < 0 ? history.version : null;
  const first = entries.slice(0, Math.max(place, 0)).filter((each) => each.kind !== "task").pop();
  return first?.kind === kind && first.summary.includes(about) ? first.version : null;
}

// For a notice's button, which may be pressed when another sensor has been chosen.
export function action(text, act, sensor = device.sensor) {
  return [text, () => choose(sensor).then(() => refresh()).then(act)];
}

// `what` is { ids } of tasks, or the { change } that took something back.
export async function bringBack(what, names) {
  await change("restore", what, { doing: `Bringing back ${names}`, about: what.ids?.[0] ?? "" });
  tell({ kind: "good", text: `Brought back ${names}.` });
}

export function tellTakenBack(text, what, names) {
  const isIt = (entry) => (what.ids ? what.ids.includes(entry.id) : entry.version === what.change);
  const until = () => device.history.some((entry) => isIt(entry) && !entry.forgotten.length);
  tell({ kind: "good", text, until, actions: [action("Bring it back", () => bringBack(what, names))] });
}

export async function takeBack(id, label, seen) {
  const photos = `those photos of ${quoted(label)}`;
  const made = await change("unlearn", { ids: [id], label }, { doing: `Taking back ${photos}`, about: id, seen });
  tellTakenBack(`Took back ${photos}.`, { change: made }, photos);
}

export async function relabel(id, label, name, seen) {
  await change("relabel", { id, label, new: name }, { doing: `Moving those photos to ${quoted(name)}`, about: id, seen });
  tell({ kind: "good", text: `Those photos now count as ${quoted(name)}, and no longer as ${quoted(label)}.` });
}

export async function askToRelabel(id, label) {
  const seen = version();
  const name = await askName(`What are these photos of ${quoted(label)} really?`, "Move them");
  if (name && name !== label) await relabel(id, label, name, seen);
}

// What this tab taught may be taken back from elsewhere, and its notice would then be untrue.
function checkOwnTasks() {
  for (const task of own.filter(({ name, sensor }) => name && sensor === device.sensor)) {
    const entry = device.history.find((each) => each.version === task.version);
    const gone = Boolean(entry?.forgotten.length);
    if (!entry || gone === Boolean(task.gone)) continue;
    task.gone = gone;
    sessionStorage.own = JSON.stringify(own);
    withdraw(entry.id);
    if (!gone || underWay) continue;
    const names = quoted(entry.forgotten[0]);
    const actions = [action("Bring it back", () => bringBack({ ids: [entry.id] }, names))];
    tell({ key: entry.id, kind: "warning", text: `Somebody else has taken back what you taught of ${names}.`, actions });
  }
}

onChange(checkOwnTasks);
