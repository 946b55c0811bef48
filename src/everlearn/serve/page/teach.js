// Gathering photos into lessons, and naming each.

import { Camera, region } from "./camera.js";
import { chosenSensor, device, onChange, photosOf } from "./device.js";
import { ask } from "./dialog.js";
import { byThing, onlyPhotos, pick } from "./files.js";
import { onHold } from "./gestures.js";
import * as lessons from "./lessons.js";
import { meant, spellingOf, suggestions } from "./names.js";
import { goTo } from "./tabs.js";
import * as tasks from "./tasks.js";
import { $, button, copyOf, counted, element, quoted, showList, write } from "./ui.js";

let isAsking = false;

const camera = new Camera($("teach"), { onPhotos: add, onChange: () => ($("snap").hidden = !camera.on) });

// Those of a sensor that is no more are shown with every other.
const isShown = ({ sensor, isCorrection }) =>
  !isCorrection && (sensor === device.sensor || !device.sensors?.some(({ name }) => name === sensor));
const shownLessons = () => lessons.all().filter(isShown);
const isReady = (lesson) => lesson.name.trim() && lessons.photosIn(lesson).length && !tasks.isTeaching(lesson);
const openLesson = () => shownLessons().find(({ closed }) => !closed) ?? lessons.begin();

export async function add(found) {
  for (const [name, files] of byThing(await onlyPhotos(found)))
    lessons.add(name ? lessons.begin({ name, closed: true }) : openLesson(), files);
}

export function addPhotosOf(name) {
  for (const lesson of shownLessons())
    if (lessons.photosIn(lesson).length) lessons.amend(lesson, { closed: true });
    else lessons.remove(lesson);
  lessons.begin({ name });
  goTo("teach");
  $("teach-choose").focus();
}

function show() {
  const all = shownLessons();
  showList($("lessons"), all, { key: ({ id }) => id, make: newCard, update });
  $("no-lessons").hidden = all.length > 0;
  const ready = all.filter(isReady).length;
  write($("teach-all"), ready > 1 && `Teach all ${ready} things`);
  $("teach").querySelector(".cropped").hidden = !chosenSensor()?.region;
}

function newCard(lesson) {
  const card = copyOf("lesson");
  const part = (name) => card.querySelector(name);
  part("input").oninput = ({ target }) => lessons.amend(lesson, { name: target.value });
  part(".more").onclick = async () => {
    const found = await onlyPhotos(await pick({ multiple: "" }));
    lessons.add(lesson, found.map(({ file }) => file));
  };
  part(".remove").onclick = async () => {
    const count = lessons.photosIn(lesson).length;
    if (!count || (await ask(`Remove ${counted(count, "photo")}?`, [["Remove", true]], { danger: true }))) lessons.remove(lesson);
  };
  part("form").onsubmit = (event) => {
    event.preventDefault();
    return teach([lesson]);
  };
  return card;
}

function update(card, lesson) {
  const part = (name) => card.querySelector(name);
  const [photos, typed] = [lessons.photosIn(lesson), lesson.name.trim()];
  showList(part(".pictures"), photos, { key: ({ id }) => id, make: newThumbnail });
  if (part("input").value !== lesson.name) part("input").value = lesson.name;
  write(part(".main"), photos.length ? `Teach ${counted(photos.length, "photo")}` : "Teach");
  part(".main").disabled = !isReady(lesson);
  // They are the task's until it ends.
  for (const each of card.children) each.toggleAttribute("inert", tasks.isTeaching(lesson));
  showList(part(".suggestions"), suggestions(typed).filter((name) => name !== typed), {
    key: (name) => name,
    make: (name) => button(name, () => lessons.amend(lesson, { name })),
  });
  showStanding(card, typed);
}

// Addresses last as long as their photos, since the browser loads a long list only as it is scrolled.
const addresses = new FinalizationRegistry(URL.revokeObjectURL);

function newThumbnail(photo) {
  const image = element("img", { loading: "lazy", src: URL.createObjectURL(photo.file), alt: photo.file.name ?? "Photo" });
  addresses.register(image, image.src);
  return element("li", {}, button(image, () => lessons.removePhotos([photo]), { title: "Remove" }));
}

async function showStanding(card, typed) {
  const asked = `${device.known?.version} ${typed}`;
  if (card.asked === asked) return;
  card.asked = asked;
  const found = typed && (await spellingOf(typed).catch(() => null));
  if (card.asked !== asked) return;
  const known = found?.same && `${quoted(found.same)} is known, from ${counted(photosOf(found.same), "photo")}.`;
  write(card.querySelector(".standing"), found && (known || `${quoted(typed)} is a new name.`));
}

// Every name is settled first, so that a question never waits behind a long task.
async function teach(chosen) {
  if (isAsking) return;
  isAsking = true;
  const named = [];
  try {
    for (const lesson of chosen.filter(isReady)) {
      const name = await meant(lesson.name.trim());
      if (!name) return;
      named.push([lesson, name]);
    }
  } finally {
    isAsking = false;
  }
  camera.stop();
  await Promise.all(named.map(async (each) => tasks.teachLesson(...each)));
}

onChange(show);
for (const { events } of [lessons, tasks]) events.addEventListener("change", show);
$("teach-choose").onclick = async () => add(await pick({ multiple: "" }));
$("teach-folder").onclick = async () => add(await pick({ webkitdirectory: "" }));
$("teach-all").onclick = () => teach(shownLessons());
onHold($("snap"), async () => {
  const [cropped, frame] = [Boolean(region), await camera.frame(region)];
  if (frame) lessons.add(openLesson(), [frame], { cropped });
});
