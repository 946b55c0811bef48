// Files that a person chooses or drops, and which of them are photos of one thing.

import { tell, withdraw } from "./notices.js";
import { counted, element } from "./ui.js";

const LARGEST_BYTES = 32e6;
const isHidden = (name) => /^\.|^(thumbs\.db|desktop\.ini|__macosx)$/i.test(name);
// A file of no known type may well be a photo, and the device will say if it is not.
const isPhoto = (file) => /^(image\/|$)/.test(file.type) && file.size <= LARGEST_BYTES;

// Resolves to each file with the folders that it lies in, as { file, folders }.
export function pick(attributes) {
  const input = element("input", { type: "file", accept: "image/*", hidden: true });
  for (const [name, value] of Object.entries(attributes)) input.setAttribute(name, value);
  document.body.append(input); // Safari drops the choice of an input that is in no page
  return new Promise((resolve) => {
    input.onchange = input.oncancel = () => {
      resolve([...input.files].map((file) => ({ file, folders: file.webkitRelativePath.split("/").slice(0, -1) })));
      input.remove();
    };
    input.click();
  });
}

// Likewise.
export async function dropped({ items }) {
  const files = [...items].filter((item) => item.kind === "file");
  const entries = files.map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  return (await Promise.all(entries.map((entry) => filesIn(entry, [])))).flat();
}

async function filesIn(entry, folders) {
  if (entry instanceof File) return [{ file: entry, folders }];
  if (entry.isFile) return [{ file: await new Promise((...ends) => entry.file(...ends)), folders }];
  const [reader, entries] = [entry.createReader(), []];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) entries.push(...some);
  entries.sort((first, second) => first.name.localeCompare(second.name));
  return (await Promise.all(entries.map((each) => filesIn(each, [...folders, entry.name])))).flat();
}

// They are copied, since a file that is moved later could no longer be sent.
export async function onlyPhotos(found) {
  const [copies, others] = [[], []];
  for (const { file, folders } of found) {
    if (folders.length && [...folders.slice(1), file.name].some(isHidden)) continue;
    const bytes = isPhoto(file) && (await file.arrayBuffer().catch(() => null));
    if (bytes) copies.push({ file: new File([bytes], file.name, { type: file.type }), folders });
    else others.push(file.name);
  }
  const text = `Left out ${counted(others.length, "file")}, as only photos of up to 32 MB will do:`;
  if (others.length) tell({ key: "left out", kind: "warning", text, items: others });
  else withdraw("left out");
  return copies;
}

// Pairs of a folder's name and its files. Loose files have no name.
// A folder is one thing, unless it has only folders in it, or several.
export function byThing(found, depth = 0) {
  const [loose, inner] = [[], new Map()];
  for (const each of found) {
    const folder = each.folders[depth];
    if (folder === undefined) loose.push(each);
    else inner.get(folder)?.push(each) ?? inner.set(folder, [each]);
  }
  const thing = (some) => (some.length ? [[some[0].folders[depth - 1], some.map(({ file }) => file)]] : []);
  if (depth && loose.length && inner.size < 2) return thing(found);
  return [...thing(loose), ...[...inner.values()].flatMap((some) => byThing(some, depth + 1))];
}
