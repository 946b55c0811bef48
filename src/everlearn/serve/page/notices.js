// What the page says: the state of the connection, and how the latest things that were done ended.

import { device, Locked, NoAnswer, onChange, unlock } from "./device.js";
import { $, button, element, newId, showList, write } from "./ui.js";

const notices = new Map();
let wrongToken = false;

// `kind` is "good", "warning", "failure" or "pending". `actions` are pairs of a text and a function.
// It replaces any notice with its `key`, and goes by itself once `until` says so.
export function tell({ key = newId(), ...notice }) {
  notices.set(key, { key, edition: newId(), ...notice });
  show();
}

export function withdraw(key) {
  if (notices.delete(key)) show();
}

// Called as something new is begun, after which old outcomes would only mislead.
export function clearOutcomes() {
  for (const [key, { kind }] of notices) if (kind !== "pending") notices.delete(key);
  show();
}

export function tellFailure(error) {
  if (error instanceof Locked) return;
  let isLost = device.connection === "lost";
  // One that only says that the device is away goes when the device is back.
  const until = () => (isLost ||= device.connection === "lost") && device.connection === "open";
  tell({ key: "failure", kind: "failure", text: error.message, until: error instanceof NoAnswer ? until : null });
}

function show() {
  for (const [key, { until }] of notices) if (until?.()) notices.delete(key);
  showList($("outcomes"), [...notices.values()], { key: ({ edition }) => edition, make: card });

  const troubles = {
    lost: "The device does not answer. Check that it is on and connected. This page keeps trying.",
    locked: wrongToken
      ? "That access token is wrong. Enter the one that the device was started with."
      : localStorage.token
        ? "The access token has changed. Enter the new one."
        : "This device needs its access token.",
    open: device.health?.problem,
  };
  write($("connection"), troubles[device.connection]);
  $("unlock").hidden = device.connection !== "locked";
}

function card({ key, kind, text, cautions = [], items = [], actions = [] }) {
  const words = element(
    "div",
    {},
    element("p", {}, text),
    ...cautions.filter(Boolean).map((each) => element("p", { className: "caution" }, each)),
    items.length && element("ul", {}, ...items.map((each) => element("li", {}, each))),
  );
  const close = button("", () => withdraw(key), { className: "close quiet", ariaLabel: "Close" });
  const buttons = [...actions.map((each) => button(...each)), kind !== "pending" && close];
  return element("li", { className: `notice ${kind}` }, words, element("div", { className: "actions" }, ...buttons));
}

async function tryToken(token) {
  wrongToken = !(await unlock(token));
  show();
}

// A token can come in the link, as #token=..., which a browser never sends.
function takeLinkedToken() {
  const [, linked] = location.hash.match(/^#token=(.+)/) ?? [];
  if (!linked) return;
  history.replaceState(null, "", location.pathname);
  tryToken(linked.replace(/%([0-9a-f]{2})/gi, (_, code) => String.fromCharCode(parseInt(code, 16))));
}

onChange(show);
takeLinkedToken();
addEventListener("hashchange", takeLinkedToken);
$("unlock").onsubmit = async (event) => {
  event.preventDefault();
  await tryToken($("token").value);
  $("token").select();
};
