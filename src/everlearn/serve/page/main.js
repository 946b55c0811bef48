import { connect, device, onChange } from "./device.js";
import "./known.js";
import { tell, tellFailure } from "./notices.js";
import * as photos from "./photos.js";
import * as recognise from "./recognise.js";
import * as task from "./task.js";
import * as teach from "./teach.js";
import { $, settle } from "./ui.js";

const tabs = document.querySelectorAll("[data-show]");
const scrolled = {};

function show(name) {
  scrolled[sessionStorage.shown] = scrollY;
  sessionStorage.shown = name;
  for (const tab of tabs) {
    tab.ariaCurrent = tab.dataset.show === name;
    $(tab.dataset.show).hidden = tab.dataset.show !== name;
  }
  scrollTo(0, scrolled[name] ?? 0);
  for (const camera of [teach.camera, recognise.camera]) if (camera.on) camera.stop();
}

// Whatever fails, in any handler, is said in one place.
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  tellFailure(event.reason);
});
addEventListener("click", (event) => event.target.closest("main button, dialog button") && settle(), true);
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", async (event) => {
  event.preventDefault();
  const files = await photos.dropped(event.dataTransfer);
  if (!files.length) return tell({ warning: "There are no photos in that." });
  if (!$("recognise").hidden && files.length === 1) return recognise.look(files);
  if ($("teach").hidden) show("teach");
  await teach.add(files);
});
for (const tab of tabs) tab.onclick = () => show(tab.dataset.show);
onChange(() => {
  if (!sessionStorage.shown && device.known) show(device.known.classes.length ? "recognise" : "teach");
});

if (sessionStorage.shown) show(sessionStorage.shown);
connect();
photos.restore(teach.update).then(task.resume);
