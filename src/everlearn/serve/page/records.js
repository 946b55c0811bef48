// Small records that outlive their tab. Each belongs to one tab, and a new tab takes up any whose
// tab is gone, as after a reload.

import { newId, pause } from "./ui.js";

const ROLL_CALL_MS = 400;
const tab = newId();
const channel = new BroadcastChannel("everlearn");
channel.addEventListener("message", ({ data }) => data === "who" && channel.postMessage(tab));

export const save = (kind, record) => localStorage.setItem(`${kind}:${record.id}`, JSON.stringify({ ...record, tab }));
export const drop = (kind, record) => localStorage.removeItem(`${kind}:${record.id}`);

export const stored = (kind) =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(`${kind}:`))
    .map((key) => JSON.parse(localStorage.getItem(key)))
    .sort((first, second) => first.time - second.time);

export async function takeUp(kind) {
  const owners = new Set(stored(kind).map((record) => record.tab));
  if (!owners.size) return [];
  channel.addEventListener("message", ({ data }) => owners.delete(data));
  channel.postMessage("who");
  await pause(ROLL_CALL_MS);
  const left = stored(kind).filter((record) => owners.has(record.tab) && record.tab !== tab);
  for (const record of left) save(kind, record);
  return left;
}
