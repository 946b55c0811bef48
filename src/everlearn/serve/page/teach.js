// Gathering photos of one thing, and naming it.

import { Camera, region } from "./camera.js";
import { device, onChange, photosOf } from "./device.js";
import { ask } from "./dialog.js";
import { meant, spellingOf, suggestions } from "./names.js";
import * as photos from "./photos.js";
import * as task from "./task.js";
import { $, button, counted, pause, pick, quoted, write } from "./ui.js";

const [HOLD_MS, MOST_IN_A_HOLD] = [300, 60];
let submitting = false;
let hold = null; // while the button is down

export const camera = new Camera($("teach"), {
  onPhotos: add,
  onChange: () => ($("snap").hidden = !camera.on),
});

export async function add(files) {
  for (const file of await photos.onlyPhotos(files)) photos.add(file);
}

async function snap() {
  const [cropped, frame] = [Boolean(region), await camera.frame(region)];
  if (frame) photos.add(frame, { cropped });
}

async function snapWhileHeld() {
  const own = (hold = {});
  for (let taken = 0; hold === own && camera.on && taken < MOST_IN_A_HOLD; taken++)
    await Promise.all([snap(), pause(HOLD_MS)]);
}

export function update() {
  const [count, typed] = [photos.gathered().length, $("name").value.trim()];
  sessionStorage.name = $("name").value;
  $("start").disabled = task.busy() || !count || !typed;
  $("start").textContent = count ? `Teach ${counted(count, "photo")}` : "Teach";
  $("gathered").hidden = !count;
  $("gathered").toggleAttribute("inert", task.busy()); // they are the task's until it ends
  const names = count || typed ? suggestions(typed).filter((name) => name !== typed) : [];
  if (names.join("\n") !== [...$("names").children].map((each) => each.textContent).join("\n"))
    $("names").replaceChildren(...names.map((name) => button(name, () => setName(name))));
}

async function showStanding() {
  const typed = $("name").value.trim();
  const found = typed && (await spellingOf(typed).catch(() => null));
  if (typed !== $("name").value.trim()) return;
  const known = found?.same && `${quoted(found.same)} is known, from ${counted(photosOf(found.same), "photo")}.`;
  write($("standing"), found && (known || `${quoted(typed)} is a new name.`));
}

function setName(name) {
  $("name").value = name;
  update();
  showStanding();
}

onChange(update);
onChange(() => device.connection === "open" && showStanding());
task.events.addEventListener("change", update);
task.events.addEventListener("learned", ({ detail }) => $("name").value === detail.name && setName(""));
$("name").value = sessionStorage.name ?? "";
$("name").oninput = () => (update(), showStanding());
$("teach-choose").onclick = async () => add(await pick({ multiple: "" }));
$("remove-all").onclick = async () => {
  const all = photos.gathered();
  if (await ask(`Remove ${counted(all.length, "photo")}?`, [["Remove", true]])) all.forEach(photos.remove);
};

const isPress = (event) => [" ", "Enter"].includes(event.key);
$("snap").onpointerdown = (event) => event.button || snapWhileHeld();
$("snap").onkeydown = (event) => {
  if (!isPress(event)) return;
  event.preventDefault();
  if (!event.repeat) snapWhileHeld();
};
$("snap").onkeyup = (event) => {
  if (isPress(event)) event.preventDefault(); // or Firefox would click as well
  hold = null;
};
$("snap").onpointerup = $("snap").onpointerleave = $("snap").onblur = () => (hold = null);
$("snap").onclick = (event) => event.detail || snap(); // from a screen reader, with no press
$("snap").oncontextmenu = (event) => event.preventDefault(); // which a long touch would open

$("lesson").onsubmit = async (event) => {
  event.preventDefault();
  if (submitting) return;
  submitting = true;
  const name = await meant($("name").value.trim()).finally(() => (submitting = false));
  if (!name) return;
  setName(name);
  camera.stop();
  await task.teach(photos.gathered(), name);
};
