// This page's tasks, one after another, from sending each to telling how it ended.
// The page gives a task its id and notes that first, so it can follow it after a reload.

import { adviceFor } from "./advice.js";
import { action, askToRelabel, remember, signature, takeBack } from "./changes.js";
import { call, device, insist, Locked, NoAnswer, onChange, refresh, version } from "./device.js";
import * as lessons from "./lessons.js";
import { clearOutcomes, show as showNotices, tell } from "./notices.js";
import { drop, save, takeUp } from "./records.js";
import { $, counted, newId, pause, percent, quoted, settle, write } from "./ui.js";

const [POLL_MS, RETRY_MS] = [300, 1500];
const [MOST_PHOTOS, MOST_BYTES] = [1000, 249e6];

// Each as { id, time, sensor, name, version, sent, accepted, cancelled, unheard }, with the id of a
// `lesson`, or the ids of `pictures` that the device has. The first is under way.
const queue = [];
let [last, sending] = [Promise.resolve(), new AbortController()];
export const events = new EventTarget(); // "change" as a task starts or ends

export const isTeaching = (lesson) => queue.some((task) => task.lesson === lesson.id);
export const picturesUnderWay = () => new Set(queue.flatMap((task) => task.pictures ?? []));

// These two resolve to the task's report, if it was learned. The name was chosen in the version
// `seen`, and follows any rename since.
export function teachLesson(lesson, name, seen = version()) {
  const photos = lessons.photosIn(lesson);
  if (photos.length > MOST_PHOTOS || photos.reduce((sum, { file }) => sum + file.size, 0) > MOST_BYTES)
    throw new Error(`${quoted(name)} has over 1,000 photos or 250 MB. Remove some, and teach them afterwards.`);
  lessons.amend(lesson, { name, closed: true });
  return start({ name, lesson: lesson.id, version: seen });
}

export const teachPictures = (pictures, name, seen = version()) => start({ name, pictures, version: seen });

function start(task) {
  if (!queue.length) clearOutcomes();
  return enqueue({ id: newId(), time: Date.now(), sensor: device.sensor, ...task });
}

export async function resume() {
  const [left] = await Promise.all([takeUp("task"), lessons.restore()]);
  for (const task of left) enqueue(task);
  for (const lesson of lessons.all()) if (lesson.isCorrection && !isTeaching(lesson)) lessons.remove(lesson);
}

function enqueue(task) {
  queue.push(task);
  note(task);
  const ended = last.then(() => follow(task));
  last = ended.catch(() => {});
  return ended;
}

function note(task, changes) {
  save("task", Object.assign(task, changes));
  changed();
}

function changed() {
  $("job").hidden = !queue.length;
  $("others").hidden = queue.length > 0 || device.connection !== "open" || !device.health?.learning;
  events.dispatchEvent(new Event("change"));
}

async function follow(task) {
  const lesson = lessons.find(task.lesson);
  show(task, "Getting ready…");
  settle();
  try {
    let job;
    while (!(job = await step(task)) || ["waiting", "running"].includes(job.state)) await pause(job ? POLL_MS : RETRY_MS);
    if (lesson && (job.state === "done" || lesson.isCorrection)) lessons.remove(lesson);
    if (job.state !== "done") return void tellEnd(job, task);
    await tellLearned(job, task);
    if (job.report.id) remember({ sensor: task.sensor, version: job.version, name: task.name });
    await refresh({ whole: true });
    return job.report;
  } finally {
    drop("task", queue.shift());
    changed();
  }
}

// Resolves to the job as it stands, or to nothing if that must be asked again.
async function step(task) {
  if (task.cancelled && !task.sent) return { state: "cancelled" };
  try {
    if (task.cancelled) show(task, "Cancelling…");
    const asked = call(`jobs/${task.id}`, { method: task.cancelled ? "DELETE" : "GET", sensor: task.sensor });
    const job = await asked.catch((error) => (error.status === 404 ? withoutJob(task) : Promise.reject(error)));
    if (!task.accepted) note(task, { accepted: true });
    if (!task.cancelled) showProgress(task, job);
    return job;
  } catch (error) {
    if (error.status === 429) show(task, "Waiting for the device, which is busy with others…");
    else if (error instanceof Locked) show(task, "Waiting for the access token…");
    else if (error instanceof NoAnswer) {
      note(task, { unheard: task.sent });
      show(task, `Waiting for the device to answer${task.cancelled ? ", to cancel" : ""}…`);
    } else if (error.name !== "AbortError") return { state: "failed", error: error.message };
  }
}

function withoutJob(task) {
  // A restart loses no upload that was accepted, but it forgets how the finished ones ended.
  if (task.accepted || (task.cancelled && task.unheard)) return { state: "forgotten" };
  if (task.cancelled) return { state: "cancelled" };
  const fields = { label: task.name, id: task.id, by: signature(), ...(task.version && { version: task.version }) };
  const options = { method: "POST", sensor: task.sensor };
  note(task, { sent: true });
  if (task.pictures) return call("teach", { ...options, json: { ...fields, pictures: task.pictures } });

  const [body, photos] = [new FormData(), lessons.photosIn(lessons.find(task.lesson))];
  if (!photos.length) return { state: "failed", error: "The photos did not arrive. Add them again." };
  for (const { file } of photos) body.append("images", file, file.name ?? "camera.jpg");
  if (photos.some((photo) => photo.cropped)) fields.region = "0,0,1,1"; // not the model's too
  for (const field of Object.entries(fields)) body.append(...field);
  show(task, "Sending the photos…");
  return call("learn", { ...options, body, signal: (sending = new AbortController()).signal });
}

function show(task, text, share) {
  write($("activity"), queue.length > 1 ? `${text} ${queue.length - 1} more to follow.` : text);
  $("cancel").disabled = Boolean(task.cancelled);
  if (share === undefined) $("progress").removeAttribute("value");
  else $("progress").value = share;
}

function showProgress(task, { state, activity, done, total }) {
  const name = quoted(task.name);
  if (state === "waiting" || activity?.startsWith("waiting")) show(task, `${name} is waiting for its turn…`);
  else if (!done || activity === "checking images") show(task, `Checking the photos of ${name}…`);
  else show(task, `Learning ${name}…`, done / total);
}

const unreadIn = ({ skipped = [] }) => skipped.map(({ path, reason }) => `${path}: ${reason}`);

function tellEnd(job, task) {
  const [name, items, { sensor }] = [quoted(task.name), unreadIn(job), task];
  const until = task.lesson && lessons.find(task.lesson) && (() => !lessons.find(task.lesson));
  const why = items.length ? "None of its files can be read:" : job.error;
  if (job.state === "failed") tell({ sensor, until, kind: "failure", text: `${name} was not learned. ${why}`, items });
  else if (job.state === "cancelled") tell({ sensor, kind: "good", text: `Cancelled. ${name} was not learned.` });
  else tell({ sensor, kind: "warning", text: `The device does not remember how the task ended. Look for ${name} under History.` });
}

async function tellLearned(job, { name: asked, sensor, cancelled, pictures = [] }) {
  const { report } = job;
  const [known, accuracy, { entries }] = await Promise.all(
    ["classes", "accuracy", "history"].map((path) => insist(path, { sensor })),
  );
  const entry = entries.find(({ id }) => id && id === report.id);
  const [name = asked] = Object.keys(entry?.classes ?? {}); // it may have been renamed
  const own = (all) => new Map(Object.entries(all)).get(name);
  const estimate = own(accuracy.classes);
  const items = unreadIn(job);
  const gone = pictures.length - Object.values(job.labels)[0];
  const cautions = [
    gone > 0 && `${counted(gone, "picture")} had gone meanwhile.`,
    cancelled && report.images && "It was too late to cancel.",
    entry?.forgotten.length && "It has been taken back since. History can bring it back.",
    report.unfamiliar.length && `These look unlike the earlier photos of ${quoted(name)}. Is the name right?`,
    ...report.relabelled.map(({ was, images }) => `${counted(images, "photo")} had been taught as ${quoted(was)}, and will count for both.`),
    ...adviceFor(own(known.images), estimate),
    items.length && `Could not read ${counted(items.length, "file")}:`,
  ];
  if (!report.images)
    return tell({ sensor, kind: "good", text: `${quoted(name)} was taught these photos before. Nothing was changed.`, cautions, items });

  const what = report.new_classes.length ? `${quoted(name)}, which is new,` : `more of ${quoted(name)}`;
  const sentences = [
    `Learned ${what} from ${counted(report.images, "photo")}.`,
    report.repeats && `It left out ${counted(report.repeats, "exact repeat")}.`,
    estimate && `It gets about ${percent(estimate.accuracy)} of photos like these right, and may do worse on another day.`,
    known.classes.length === 1 && "Next, teach it something else to tell that from.",
  ];
  const actions = [
    action("Wrong name", () => askToRelabel(report.id, name), sensor),
    action("Take back", () => takeBack(report.id, name), sensor),
  ];
  const text = sentences.filter(Boolean).join(" ");
  tell({ sensor, key: report.id, kind: "good", text, cautions, items, actions: entry?.forgotten.length ? [] : actions });
}

onChange(changed);
lessons.events.addEventListener("change", showNotices);
$("cancel").onclick = () => {
  for (const task of queue) note(task, { cancelled: true });
  show(queue[0], "Cancelling…");
  sending.abort();
};
