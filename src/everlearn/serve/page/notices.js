// What the page says: the state of the connection, and how the latest things that were done ended.

import { device, Locked, onChange, refresh, unlock } from "./device.js";
import { $, button, element, newId, showList, write } from "./ui.js";

const notices = new Map();
let [wrongToken, connection] = [false, device.connection];

// `kind` is "good", "warning", "failure" or "pending". `actions` are pairs of a text and a function.
// It replaces any notice with its `key`, and goes by itself once `until` says so.
export function tell({ key = newId(), sensor = device.sensor, ...notice }) {
  notices.set(key, { key, sensor, edition: newId(), ...notice });
  show();
}

// With a `kind`, only if it is still of that kind.
export function withdraw(key, kind) {
  if ((!kind || notices.get(key)?.kind === kind) && notices.delete(key)) show();
}

// Called as something new is begun, after which old outcomes would only mislead.
export function clearOutcomes() {
  for (const [key, { kind }] of notices) if (kind !== "pending") notices.delete(key);
  show();
}

export function tellFailure(error) {
  if (!(error instanceof Locked)) tell({ key: "failure", sensor: null, kind: "failure", text: error.message });
}

export function show() {
  // A device that has been away may have been mended.
  const isBack = connection !== "open" && device.connection === "open";
  ({ connection } = device);
  if (isBack) wrongToken = false;
  for (const [key, { kind, until }] of notices) if (until?.() || (isBack && kind === "failure")) notices.delete(key);
  showList($("outcomes"), [...notices.values()], { key: ({ edition }) => edition, make: card });

  const lost = "The device does not answer. Check that it is on and connected. This page keeps trying.";
  write($("connection"), { lost, open: device.health?.problem }[connection]);
  const asking = localStorage.token ? "The access token has changed. Enter the new one." : "This device needs its access token.";
  write($("locked"), wrongToken ? "That access token is wrong. Enter the one that the device was started with." : asking);
  if ($("unlock").open !== (connection === "locked")) $("unlock")[connection === "locked" ? "showModal" : "close"]();
}

function card({ key, sensor, kind, text, cautions = [], items = [], actions = [] }) {
  const words = element(
    "div",
    {},
    element("p", {}, device.sensors?.length > 1 && sensor && element("b", {}, element("bdi", {}, sensor), ": "), text),
    ...cautions.filter(Boolean).map((each) => element("p", { className: "caution" }, each)),
    items.length && element("ul", {}, ...items.map((each) => element("li", {}, each))),
  );
  const close = button("", () => withdraw(key), { className: "close quiet", ariaLabel: "Close" });
  const buttons = [...actions.map((each) => button(...each)), kind !== "pending" && close];
  return element("li", { className: `notice ${kind}` }, words, element("div", { className: "actions" }, ...buttons));
}

async function tryToken(token) {
  const isRight = await unlock(token);
  await refresh();
  wrongToken = !isRight && device.connection === "locked";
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
$("unlock").oncancel = () => false;
$("unlock").onclose = show; // a browser may close it all the same
$("unlock").onsubmit = async (event) => {
  event.preventDefault();
  await tryToken($("token").value);
  $("token").select();
};
