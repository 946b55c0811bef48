// The photos gathered for the next task. The browser keeps them, so that a reload loses none.

import { tell } from "./notices.js";
import { $, element, few, newId, pause } from "./ui.js";

const LARGEST_BYTES = 32e6;
const ROLL_CALL_MS = 400;
const isNewTab = !sessionStorage.tab;
let tab = (sessionStorage.tab ??= newId());

const channel = new BroadcastChannel("everlearn");
channel.addEventListener("message", ({ data }) => data === "who" && channel.postMessage(tab));

// By id, each as { id, tab, time, file, cropped, gathered }. Those of a correction are not gathered.
const photos = new Map();
const thumbnails = new Map();
let [clock, unsaved, changed] = [0, 0, () => {}];

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("everlearn");
  opening.onupgradeneeded = () => opening.result.createObjectStore("photos", { keyPath: "id" });
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

// While the browser has not kept them, or if it will not, it asks before it leaves the page.
onbeforeunload = (event) => void (unsaved && photos.size && event.preventDefault());

async function stored(act) {
  unsaved += 1;
  try {
    const transaction = (await database).transaction("photos", "readwrite");
    const request = act(transaction.objectStore("photos"));
    await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
    unsaved -= 1;
    return request.result;
  } catch {
    return undefined;
  }
}

// A tab takes up its own photos. A new one takes up those of the last that was closed with some.
export async function restore(onChange) {
  changed = onChange;
  const kept = ((await stored((store) => store.getAll())) ?? []).map(sendable).sort((a, b) => a.time - b.time);
  const open = kept.length ? await openTabs() : new Set();
  if (open.has(tab)) tab = sessionStorage.tab = newId(); // this is a copy of that one
  const left = isNewTab && kept.filter((photo) => !open.has(photo.tab)).pop()?.tab;
  for (const photo of kept) {
    if (photo.tab === left && !photo.gathered) remove(photo.id);
    else if (photo.tab === left) keep({ ...photo, tab });
    else if (photo.tab === tab) show(photo);
  }
  if (left && thumbnails.size) tell({ warning: "Teach has photos from a page that was closed." });
  changed();
}

// Safari 26.5 uploads a file that came from IndexedDB as an empty body, but not one made of it.
function sendable(photo) {
  const { file } = photo;
  return { ...photo, file: new File([file], file.name ?? "camera.jpg", { type: file.type }) };
}

async function openTabs() {
  const open = new Set();
  channel.addEventListener("message", ({ data }) => open.add(data));
  channel.postMessage("who");
  await pause(ROLL_CALL_MS);
  return open;
}

function keep(photo) {
  show(photo);
  stored((store) => store.put(photo));
}

export const gathered = () => [...thumbnails.keys()];
export const withIds = (ids) => ids.map((id) => photos.get(id)).filter(Boolean);

export function add(file, { cropped = false, gathered = true } = {}) {
  clock = Math.max(Date.now(), clock + 1);
  const photo = { id: newId(), tab, time: clock, file, cropped, gathered };
  keep(photo);
  changed();
  return photo.id;
}

// A file of no known type may well be a photo, and the device will say if it is not.
const isPhoto = (file) => /^(image\/|$)/.test(file.type) && file.size <= LARGEST_BYTES;

// They are copied, since a file that is moved later could no longer be sent.
export async function onlyPhotos(files) {
  const [copies, others] = [[], []];
  for (const file of files) {
    const bytes = isPhoto(file) && (await file.arrayBuffer().catch(() => null));
    if (bytes) copies.push(new File([bytes], file.name, { type: file.type }));
    else others.push(file.name);
  }
  tell(others.length ? { warning: `Left out ${few(others)}: only photos of up to 32 MB will do.` } : {});
  return copies;
}

export function remove(id) {
  const thumbnail = thumbnails.get(id);
  if (thumbnail) URL.revokeObjectURL(thumbnail.querySelector("img").src);
  thumbnail?.remove();
  thumbnails.delete(id);
  photos.delete(id);
  stored((store) => store.delete(id));
  changed();
}

function show(photo) {
  photos.set(photo.id, photo);
  if (!photo.gathered) return;
  const [src, alt] = [URL.createObjectURL(photo.file), photo.file.name ?? "Photo"];
  const image = element("img", { loading: "lazy", src, alt });
  const remover = element("button", { title: "Remove", onclick: () => remove(photo.id) }, image);
  thumbnails.set(photo.id, $("photos").appendChild(element("li", {}, remover)));
}

// The files of a drop, with those in its folders.
export async function dropped({ items }) {
  const files = [...items].filter((item) => item.kind === "file");
  const entries = files.map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  return (await Promise.all(entries.map(filesIn))).flat();
}

async function filesIn(entry) {
  if (entry instanceof File) return [entry];
  if (entry.isFile) return [await new Promise((...ends) => entry.file(...ends))];
  const [reader, entries] = [entry.createReader(), []];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; )
    entries.push(...some.filter(({ name }) => !/^\.|^(thumbs\.db|desktop\.ini)$/i.test(name)));
  entries.sort((first, second) => first.name.localeCompare(second.name));
  return (await Promise.all(entries.map(filesIn))).flat();
}
