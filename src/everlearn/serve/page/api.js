// Calls to the service. A token can come in the link, as #token=..., which is never sent as such.

import { ask } from "./ui.js";

const [, linked] = location.hash.match(/^#token=(.+)/) ?? [];
if (linked) {
  keep(linked.replace(/%([0-9a-f]{2})/gi, (_, code) => String.fromCharCode(parseInt(code, 16))));
  history.replaceState(null, "", location.pathname);
}
let asking = null;

function keep(token) {
  localStorage.token = token.replace(/[^!-~]/g, ""); // a header can hold nothing else
}

export async function call(path, method = "GET", content, signal) {
  const headers = localStorage.token ? { Authorization: `Bearer ${localStorage.token}` } : {};
  const json = content !== undefined && !(content instanceof FormData);
  if (json) headers["Content-Type"] = "application/json";
  const body = json ? JSON.stringify(content) : content;
  const response = await fetch(path, { method, headers, body, signal }).catch(() => {
    if (signal?.aborted) throw new Error("Stopped sending the photos.");
    throw new Error("The device does not answer. Check that it is on and connected.");
  });
  if (response.status === 401) {
    asking ??= ask("Enter this device's access token", "Unlock", { value: "", secret: true });
    const token = await asking;
    asking = null;
    if (!token) throw new Error("This device needs its access token. Reload the page to enter it.");
    keep(token);
    return call(path, method, content, signal);
  }
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  const failure = new Error(answer.detail ?? `The device failed (${response.status}). Try again.`);
  throw Object.assign(failure, { status: response.status });
}

export function upload(photos, label) {
  const form = new FormData();
  for (const photo of photos) form.append("images", photo, photo.name ?? "camera.jpg");
  if (label) form.append("label", label);
  return form;
}
