// What the page says: the state of the connection, and the outcome of the last thing done.

import { device, NoAnswer, onChange, unlock, version } from "./device.js";
import { $, write } from "./ui.js";

let notice = {};

// `good` and `warning` are shown apart. With `about`, a version, both go when the model has another.
export function tell(given = {}) {
  notice = given;
  show();
}

export function tellFailure(error) {
  tell({ failure: error.message, whileLost: error instanceof NoAnswer, seen: error.seen });
}

// `seen` is the version that a change was sent for, if it was a change that got no answer.
function afterLoss(seen) {
  if (!seen) return {};
  const done = "The connection dropped during that change. The list shows how things stand now.";
  const undone = "The connection dropped, and that change was not made. Try it again.";
  return { warning: seen === version() ? undone : done, about: version() };
}

function show() {
  const { connection, health } = device;
  if (notice.about && notice.about !== version()) notice = {};
  if (notice.whileLost && connection === "open") notice = afterLoss(notice.seen);
  write($("message"), notice.good);
  write($("warning"), notice.warning);
  write($("failure"), notice.failure);
  $("outcome").hidden = !(notice.good || notice.warning || notice.failure);

  const troubles = {
    lost: "The device does not answer. Check that it is on and connected. This page keeps trying.",
    locked: localStorage.token
      ? "That access token is wrong. Enter the one that the device was started with."
      : "This device needs its access token.",
    open: health?.problem,
  };
  write($("connection"), troubles[connection]);
  $("unlock").hidden = connection !== "locked";
}

onChange(show);
$("clear").onclick = () => tell();
$("unlock").onsubmit = async (event) => {
  event.preventDefault();
  await unlock($("token").value);
  show();
  $("token").select();
};
