// A lesson is the photos of one thing, gathered for one task. The browser keeps them until they are
// learned or removed, so that a reload loses none.

import { device } from "./device.js";
import { drop, save, stored, takeUp } from "./records.js";
import { newId } from "./ui.js";

// By id, each as { id, time, sensor, name, closed, isCorrection }. A closed one gets photos only if asked.
const lessons = new Map();
// By id, each as { id, time, lesson, file, cropped }.
const photos = new Map();
export const events = new EventTarget();
let [clock, unsaved] = [0, 0];

const changed = () => events.dispatchEvent(new Event("change"));
const now = () => (clock = Math.max(Date.now(), clock + 1));

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("everlearn");
  opening.onupgradeneeded = () => opening.result.createObjectStore("photos", { keyPath: "id" });
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

// While the browser has not kept them, or if it will not, it asks before it leaves the page.
onbeforeunload = (event) => void (unsaved && photos.size && event.preventDefault());

async function inStore(act) {
  unsaved += 1;
  try {
    const transaction = (await database).transaction("photos", "readwrite");
    const request = act(transaction.objectStore("photos"));
    await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
    unsaved -= 1;
    return request?.result;
  } catch {
    return undefined;
  }
}

export async function restore() {
  for (const lesson of await takeUp("lesson")) lessons.set(lesson.id, lesson);
  const kept = (await inStore((store) => store.getAll())) ?? [];
  const listed = new Set(stored("lesson").map(({ id }) => id));
  kept.sort((first, second) => first.time - second.time);
  for (const photo of kept) if (lessons.has(photo.lesson)) photos.set(photo.id, sendable(photo));
  // The browser may have kept photos, and lost the record of their lesson.
  const strays = kept.filter((photo) => !listed.has(photo.lesson)).map(sendable);
  if (strays.length) {
    add(begin({ closed: true }), strays.map(({ file }) => file));
    removePhotos(strays);
  }
  changed();
}

// Safari 26.5 uploads a file that came from IndexedDB as an empty body, but not one made of it.
function sendable(photo) {
  const { file } = photo;
  return { ...photo, file: new File([file], file.name ?? "camera.jpg", { type: file.type }) };
}

export const all = () => [...lessons.values()];
export const find = (id) => lessons.get(id);
export const photosIn = (lesson) => [...photos.values()].filter((photo) => photo.lesson === lesson?.id);

export function begin(properties) {
  const lesson = { id: newId(), time: now(), sensor: device.sensor, name: "", ...properties };
  lessons.set(lesson.id, lesson);
  return amend(lesson);
}

export function amend(lesson, changes) {
  if (lessons.has(lesson.id)) save("lesson", Object.assign(lesson, changes));
  changed();
  return lesson;
}

export function add(lesson, files, { cropped = false } = {}) {
  const added = files.map((file) => ({ id: newId(), time: now(), lesson: lesson.id, file, cropped }));
  for (const photo of added) photos.set(photo.id, photo);
  inStore((store) => added.forEach((photo) => store.put(photo)));
  changed();
}

export function removePhotos(gone) {
  for (const { id } of gone) photos.delete(id);
  inStore((store) => gone.forEach(({ id }) => store.delete(id)));
  changed();
}

export function remove(lesson) {
  lessons.delete(lesson.id);
  drop("lesson", lesson);
  removePhotos(photosIn(lesson));
}
