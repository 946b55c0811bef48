// The one place that talks to the device, and that knows how it and the connection are doing.

import { pause } from "./ui.js";

const [POLL_MS, PATIENCE_MS, RETRY_MS] = [500, 10000, 1500];

export const device = {
  connection: "opening", // or "open", "lost", "locked"
  sensors: null, // each one's state, once they have loaded. There are none without a camera
  sensor: sessionStorage.sensor ?? null, // the name of the chosen one. The rest is about its model
  health: null,
  known: null, // null until the classes have loaded, which is not the same as having none
  history: [], // the latest entries, newest first
  accuracy: new Map(),
};
const listeners = [];

export const onChange = (listener) => listeners.push(listener);
export const version = () => device.known?.version;
export const photosOf = (name) => device.known?.images.get(name) ?? 0;
export const chosenSensor = () => device.sensors?.find(({ name }) => name === device.sensor);

// Whoever listens for the sensors' answers is told often, and the others only of a real change.
export const events = new EventTarget();

function update(changes) {
  Object.assign(device, changes);
  for (const listener of listeners) listener();
}

// The device was not reached, so nothing is known of what it did.
export class NoAnswer extends Error {}
// It did nothing, as it wants its token. The page asks for that, and needs say no more.
export class Locked extends NoAnswer {}

export async function call(path, { method = "GET", query, json, body, signal, sensor = device.sensor, token } = {}) {
  token ??= localStorage.token;
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (json) [method, headers["Content-Type"], body] = ["POST", "application/json", JSON.stringify(json)];
  const parameters = String(new URLSearchParams({ ...query, ...(sensor && { sensor }) }));
  let [connection, response, answer] = ["lost"];
  const patience = new AbortController(); // AbortSignal.timeout needs Safari 16
  const timer = setTimeout(() => patience.abort(), body && !json ? 12 * PATIENCE_MS : PATIENCE_MS);
  try {
    const address = parameters ? `${path}?${parameters}` : path;
    response = await fetch(address, { method, headers, body, signal: signal ?? patience.signal });
    answer = await (response.headers.get("Content-Type") === "image/jpeg" ? response.blob() : response.text());
    // These three come from a proxy in front of a device that is down, or from one that is full.
    if (![502, 503, 504].includes(response.status)) connection = response.status === 401 ? "locked" : "open";
  } catch (error) {
    if (signal?.aborted) throw error;
  } finally {
    clearTimeout(timer);
  }
  if (connection === "locked") throw new Locked("Enter the access token first.");
  if (connection === "lost") throw new NoAnswer("The device did not answer that. Try again.");
  if (response.ok) return answer instanceof Blob ? answer : JSON.parse(answer);
  const detail = answer.startsWith("{") && JSON.parse(answer).detail;
  const failure = new Error(detail || `The device failed (${response.status}). Try again.`);
  throw Object.assign(failure, { status: response.status, passing: response.headers.has("Retry-After") });
}

// For what is safe to send twice. `onSilence` is called for each try that got no answer.
export async function insist(path, options, onSilence) {
  for (;;) {
    try {
      return await call(path, options);
    } catch (error) {
      if (!(error instanceof NoAnswer)) throw error;
      onSilence?.(error);
      await pause(RETRY_MS);
    }
  }
}

let refreshing = Promise.resolve();

// One at a time, so that an older state never replaces a newer.
// An undo can bring a version back without its undo copy, so at times the `whole` is asked for.
export function refresh({ whole = false } = {}) {
  refreshing = refreshing.then(() => load(whole)).catch((error) => {
    const connection = error instanceof Locked ? "locked" : "lost"; // whatever failed, what is shown is old
    if (connection !== device.connection) update({ connection });
  });
  return refreshing;
}

async function load(whole) {
  const sensors = await call("sensors", { sensor: null });
  const isFirst = !device.sensors;
  device.sensors = sensors;
  if (!chosenSensor() && (sensors.length || device.sensor)) setSensor(sensors[0]?.name ?? null);
  events.dispatchEvent(new Event("sensors"));

  const { sensor } = device;
  const changes = { connection: "open", health: await call("health") };
  if (whole || changes.health.version !== version()) {
    const [known, { entries }] = [await call("classes"), await call("history")];
    // A map, since a class may be named like a property of every object.
    Object.assign(changes, { known: { ...known, images: new Map(Object.entries(known.images)) }, history: entries });
  }
  if (sensor !== device.sensor) return;
  const isNews = ([name, value]) => name === "known" || JSON.stringify(value) !== JSON.stringify(device[name]);
  if (isFirst || Object.entries(changes).some(isNews)) update(changes);
  loadAccuracy();
}

// Apart from the rest, since for many classes it takes a while.
let estimating = false;
async function loadAccuracy() {
  const { sensor } = device;
  if (estimating || device.accuracy.version === version()) return;
  estimating = true;
  const found = await call("accuracy").catch(() => null);
  estimating = false;
  if (found && sensor === device.sensor)
    update({ accuracy: Object.assign(new Map(Object.entries(found.classes)), { version: found.version }) });
}

function setSensor(sensor) {
  if (sensor) sessionStorage.sensor = sensor;
  update({ sensor, known: null, history: [], accuracy: new Map() });
}

export function choose(sensor) {
  if (sensor === device.sensor) return Promise.resolve();
  setSensor(sensor);
  return refresh();
}

// A token is kept only if it is right, so that a wrong link does not lose the one that works.
export async function unlock(given) {
  const token = given.replace(/[^!-~]/g, ""); // a header can hold nothing else
  for (;;) {
    try {
      await call("sensors", { sensor: null, token });
      localStorage.token = token;
      return true;
    } catch (error) {
      if (error instanceof Locked) return false;
      await pause(RETRY_MS);
    }
  }
}

export async function connect() {
  addEventListener("visibilitychange", () => document.hidden || refresh({ whole: true }));
  for (;;) {
    if (!document.hidden) await refresh();
    await pause(POLL_MS);
  }
}
