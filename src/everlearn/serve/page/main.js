import { call } from "./api.js";
import { classes, refresh } from "./known.js";
import * as recognise from "./recognise.js";
import * as teach from "./teach.js";
import { $, tell } from "./ui.js";

const REFRESH_MS = 3000;
const tabs = document.querySelectorAll("[data-show]");

function show(name) {
  for (const tab of tabs) {
    tab.ariaCurrent = tab.dataset.show === name;
    $(tab.dataset.show).hidden = tab.dataset.show !== name;
  }
  for (const camera of [teach.camera, recognise.camera]) if (camera.on) camera.stop();
  tell();
  if (name === "recognise") recognise.lookAgain();
}

// Whatever fails, in any handler, is said in one place.
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  tell(event.reason.message, true);
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", async (event) => {
  event.preventDefault();
  const files = [...event.dataTransfer.files];
  if (!$("recognise").hidden) return recognise.look(files);
  if ($("teach").hidden) show("teach");
  teach.add(files);
});
for (const tab of tabs) tab.onclick = () => show(tab.dataset.show);

async function start() {
  setInterval(() => document.hidden || $("dialog").open || refresh().catch(() => {}), REFRESH_MS);
  try {
    await refresh();
  } finally {
    if (!document.querySelector("[aria-current=true]")) show(classes.length ? "recognise" : "teach");
  }
  const job = (await call("jobs")).find((each) => ["waiting", "running"].includes(each.state));
  if (job && !teach.busy) await teach.follow(job, "something new");
}

start();
