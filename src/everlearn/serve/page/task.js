// This page's own task, from sending it to telling how it ended.
// The page gives the task its id and notes that first, so it knows its own after a reload.

import { call, device, NoAnswer, onChange, refresh, version } from "./device.js";
import { adviceFor } from "./known.js";
import { tell } from "./notices.js";
import * as photos from "./photos.js";
import { $, counted, few, newId, pause, quoted, settle, write } from "./ui.js";

const [POLL_MS, RETRY_MS] = [300, 1500];
const [MOST_PHOTOS, MOST_BYTES] = [1000, 249e6];

// { id, name, photos, version, sent, accepted, cancelled, unheard }
let task = JSON.parse(sessionStorage.task ?? "null");
let sending = new AbortController();
export const events = new EventTarget(); // "change" as a task starts or ends, and "learned"
export const busy = () => Boolean(task);

function note(changes) {
  task = changes && { ...task, ...changes };
  sessionStorage.task = JSON.stringify(task);
  events.dispatchEvent(new Event("change"));
  showOthers();
}

export function teach(ids, name) {
  if (task) return;
  const bytes = photos.withIds(ids).reduce((sum, { file }) => sum + file.size, 0);
  if (ids.length > MOST_PHOTOS || bytes > MOST_BYTES)
    throw new Error("That is over 1,000 photos or 250 MB. Remove some, and teach them afterwards.");
  tell();
  note({ id: newId(), name, photos: ids, version: version() });
  return follow();
}

export const resume = () => task && follow();

async function follow() {
  const own = task;
  $("job").hidden = false;
  show("Getting ready…");
  settle();
  try {
    let job;
    while (!(job = await step()) || ["waiting", "running"].includes(job.state))
      await pause(job ? POLL_MS : RETRY_MS);
    await refresh();
    conclude(job, task);
    if (job.state === "done") events.dispatchEvent(new CustomEvent("learned", { detail: { name: own.name, version: job.report.images && job.version } }));
    if (job.state === "done") own.photos.forEach(photos.remove);
  } finally {
    for (const { id, gathered } of photos.withIds(own.photos)) if (!gathered) photos.remove(id);
    $("job").hidden = true;
    note(null);
  }
}

// Resolves to the job as it stands, or to nothing if that must be asked again.
async function step() {
  try {
    if (task.cancelled) show("Cancelling…");
    const job = await call(`jobs/${task.id}`, { method: task.cancelled ? "DELETE" : "GET" }).catch(
      (error) => (error.status === 404 ? withoutJob() : Promise.reject(error)),
    );
    if (!task.accepted) note({ accepted: true });
    if (!task.cancelled) showProgress(job);
    return job;
  } catch (error) {
    if (error.status === 429) show("Waiting for the device, which is busy with others…");
    else if (error instanceof NoAnswer) {
      note({ unheard: task.sent });
      show(`Waiting for the device to answer${task.cancelled ? ", to cancel" : ""}…`);
    } else if (!sending.signal.aborted) return { state: "failed", error: error.message };
  }
}

function withoutJob() {
  // A restart loses no task that was accepted, but it forgets how the finished ones ended.
  if (task.accepted || (task.cancelled && task.unheard)) return { state: "forgotten" };
  if (task.cancelled) return { state: "cancelled" };
  const [body, own] = [new FormData(), photos.withIds(task.photos)];
  if (!own.length) return { state: "failed", error: "The photos did not arrive. Add them again." };
  for (const { file } of own) body.append("images", file, file.name ?? "camera.jpg");
  body.append("label", task.name);
  body.append("id", task.id);
  if (task.version) body.append("version", task.version);
  if (own.some((photo) => photo.cropped)) body.append("region", "0,0,1,1"); // not the model's too
  note({ sent: true });
  show("Sending the photos…");
  return call("learn", { method: "POST", body, signal: (sending = new AbortController()).signal });
}

function show(text, share) {
  write($("activity"), text);
  $("cancel").disabled = Boolean(task.cancelled);
  if (share === undefined) $("progress").removeAttribute("value");
  else $("progress").value = share;
}

function showProgress({ state, activity, done, total }) {
  const name = quoted(task.name);
  if (state === "waiting" || activity?.startsWith("waiting"))
    show(`${name} is waiting for its turn…`);
  else if (!done || activity === "checking images") show(`Checking the photos of ${name}…`);
  else show(`Learning ${name}…`, done / total);
}

function conclude({ state, report, error }, { name, cancelled }) {
  if (state === "failed") return tell({ failure: `${quoted(name)} was not learned. ${error}` });
  if (state === "cancelled") return tell({ good: `Cancelled. ${quoted(name)} was not learned.` });
  if (state === "forgotten")
    return tell({ warning: `The task is over, but the device does not remember how it ended. Look for ${quoted(name)} under Known.` });
  const unread = report.skipped.map((each) => each.path);
  const warnings = [
    cancelled && report.images && "It was too late to cancel.",
    unread.length && `Could not read ${few(unread)}.`,
    report.unfamiliar.length && `These look unlike the earlier photos of ${quoted(name)}. Is the name right?`,
    ...report.relabelled.map(({ was, images }) => `${counted(images, "photo")} had been taught as ${quoted(was)}, and will count for both.`),
    ...adviceFor(name, report.confusions[0]?.taken_for),
  ];
  const what = report.new_classes.length ? `${quoted(name)}, which is new,` : `more of ${quoted(name)}`;
  const repeats = report.repeats ? ` It already had ${report.repeats}.` : "";
  tell({
    good: report.images
      ? `Learned ${what} from ${counted(report.images, "photo")}.${repeats}`
      : `${quoted(name)} was taught these photos before. Nothing was changed.`,
    warning: warnings.filter(Boolean).join(" "),
  });
}

function showOthers() {
  $("others").hidden = Boolean(task) || device.connection !== "open" || !device.health?.learning;
}

onChange(showOthers);
$("cancel").onclick = () => {
  note({ cancelled: true });
  show("Cancelling…");
  sending.abort();
};
