// The one place that talks to the device, and that knows how it and the connection are doing.

import { pause } from "./ui.js";

const [POLL_MS, PATIENCE_MS] = [1000, 10000];

export const device = {
  connection: "opening", // or "open", "lost", "locked"
  health: null,
  known: null, // null until the classes have loaded, which is not the same as having none
  lookalikes: new Map(),
};
const listeners = [];

export const onChange = (listener) => listeners.push(listener);
export const version = () => device.known?.version;
export const photosOf = (name) => device.known?.images.get(name) ?? 0;

function update(changes) {
  Object.assign(device, changes);
  for (const listener of listeners) listener();
}

// The device was not reached, or wants its token. Nothing is known of what it did.
export class NoAnswer extends Error {}

export async function call(path, { method = "GET", json, body, signal } = {}) {
  const headers = localStorage.token ? { Authorization: `Bearer ${localStorage.token}` } : {};
  if (json) [headers["Content-Type"], body] = ["application/json", JSON.stringify(json)];
  let [connection, response, answer] = ["lost"];
  // A photo may be long on its way, and a change long in saving.
  const patience = new AbortController(); // AbortSignal.timeout needs Safari 16
  const timer = setTimeout(() => patience.abort(), body ? 12 * PATIENCE_MS : PATIENCE_MS);
  try {
    response = await fetch(path, { method, headers, body, signal: signal ?? patience.signal });
    answer = await response.text();
    // These three come from a proxy in front of a device that is down, or from one that is full.
    if (![502, 503, 504].includes(response.status))
      connection = response.status === 401 ? "locked" : "open";
  } catch (error) {
    if (signal?.aborted) throw error;
  } finally {
    clearTimeout(timer);
  }
  // Only a poll reopens it, so that what is then shown is how things stand.
  if (connection !== "open" && connection !== device.connection) update({ connection });
  if (connection !== "open") throw new NoAnswer("The device did not answer that. Try again later.");
  if (response.ok) return JSON.parse(answer);
  const detail = answer.startsWith("{") && JSON.parse(answer).detail;
  const failure = new Error(detail || `The device failed (${response.status}). Try again.`);
  throw Object.assign(failure, { status: response.status });
}

let refreshing = Promise.resolve();

// One at a time, so that an older state never replaces a newer.
// An undo can bring a version back without its undo copy, so at times the `whole` is asked for.
export function refresh({ whole = false } = {}) {
  refreshing = refreshing.then(() => load(whole)).catch(() => {}); // `connection` tells of a failure
  return refreshing;
}

async function load(whole) {
  const [health, connection] = [await call("health"), "open"];
  if (whole || health.version !== version()) {
    const known = await call("classes");
    // Maps, since a class may be named like a property of every object.
    const images = new Map(Object.entries(known.images));
    update({ connection, health, known: { ...known, images } });
  } else if (connection !== device.connection || health.learning !== device.health.learning || health.problem !== device.health.problem)
    update({ connection, health });
  if (device.lookalikes.version !== version()) {
    const found = await call("lookalikes");
    const lookalikes = new Map(Object.entries(found.lookalikes));
    update({ lookalikes: Object.assign(lookalikes, { version: found.version }) });
  }
}

// `seen` is the version that the user decided on. Resolves to the one that the change made.
export async function change(path, seen, json = {}) {
  try {
    return (await call(path, { method: "POST", json: { ...json, version: seen } })).version;
  } catch (error) {
    throw Object.assign(error, { seen });
  } finally {
    await refresh({ whole: true });
  }
}

export function unlock(token) {
  localStorage.token = token.replace(/[^!-~]/g, ""); // a header can hold nothing else
  return refresh();
}

// A token can come in the link, as #token=..., which a browser never sends.
function takeToken() {
  const [, linked] = location.hash.match(/^#token=(.+)/) ?? [];
  if (linked) {
    history.replaceState(null, "", location.pathname);
    unlock(linked.replace(/%([0-9a-f]{2})/gi, (_, code) => String.fromCharCode(parseInt(code, 16))));
  }
}

export async function connect() {
  takeToken();
  addEventListener("hashchange", takeToken);
  addEventListener("visibilitychange", () => document.hidden || refresh({ whole: true }));
  for (;;) {
    if (!document.hidden) await refresh();
    await pause(POLL_MS);
  }
}
