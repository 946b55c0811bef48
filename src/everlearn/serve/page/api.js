// Calls to the service. A token can come in the link, as #token=..., which is never sent as such.

import { ask } from "./ui.js";

const [, linked] = location.hash.match(/^#token=(.+)/) ?? [];
if (linked) {
  localStorage.token = decodeURIComponent(linked);
  history.replaceState(null, "", location.pathname);
}
let asking = null;

export async function call(path, method = "GET", content) {
  const headers = localStorage.token ? { Authorization: `Bearer ${localStorage.token}` } : {};
  const json = content !== undefined && !(content instanceof FormData);
  if (json) headers["Content-Type"] = "application/json";
  const body = json ? JSON.stringify(content) : content;
  const response = await fetch(path, { method, headers, body }).catch(() => {
    throw new Error("The device does not answer. Check that it is on and connected.");
  });
  if (response.status === 401) {
    asking ??= ask("Enter this device's access token", "Unlock", { value: "", secret: true });
    const token = await asking;
    asking = null;
    if (!token) throw new Error("This device needs its access token. Reload the page to enter it.");
    localStorage.token = token.replace(/[^!-~]/g, ""); // a header can hold nothing else
    return call(path, method, content);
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
