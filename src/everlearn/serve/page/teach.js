// Gathering photos, and following a task as it is learned.

import { call, upload } from "./api.js";
import { Camera } from "./camera.js";
import { refresh, spelt } from "./known.js";
import { $, counted, element, pause, pick, tell } from "./ui.js";

const POLL_MS = 300;
const photos = new Map(); // to their thumbnails
export let busy = false;

export const camera = new Camera($("teach-video"), $("teach-camera"), {
  onPhotos: add,
  onChange: () => ($("snap").hidden = !camera.on),
});

export function add(files) {
  for (const file of files) {
    const image = element("img", { src: URL.createObjectURL(file), alt: file.name ?? "Photo" });
    const button = element("button", { title: "Remove", onclick: () => remove(file) }, image);
    photos.set(file, $("photos").appendChild(element("li", {}, button)));
  }
  update();
}

function remove(file) {
  const thumbnail = photos.get(file);
  if (!thumbnail) return;
  URL.revokeObjectURL(thumbnail.querySelector("img").src);
  thumbnail.remove();
  photos.delete(file);
  update();
}

function update() {
  $("start").disabled = busy || !photos.size || !$("name").value.trim();
  $("start").textContent = photos.size ? `Teach ${counted(photos.size, "photo")}` : "Teach";
  $("correct").disabled = busy;
}

// Resolves to whether they were learned.
export function teach(files, name) {
  const sending = new AbortController();
  $("cancel").onclick = () => sending.abort();
  return follow(call("learn", "POST", upload(files, name), sending.signal), `“${name}”`);
}

export async function follow(started, what) {
  const show = (text, share) => {
    $("activity").textContent = text;
    if (share === undefined) $("progress").removeAttribute("value");
    else $("progress").value = share;
  };
  busy = true;
  $("job").hidden = false;
  $("job").scrollIntoView({ block: "nearest" });
  tell();
  update();
  show("Sending the photos…");
  try {
    let job = await started;
    $("cancel").onclick = () => call(`jobs/${job.id}`, "DELETE");
    while (["waiting", "running"].includes(job.state)) {
      if (job.unheard) show("Waiting for the device to answer…");
      else if (!job.done) show("Getting ready…");
      else if (job.activity === "checking images") show("Checking the photos…");
      else show(`Learning ${what}…`, job.done / job.total);
      await pause(POLL_MS);
      job = await call(`jobs/${job.id}`).catch((error) => {
        if (error.status === 404) throw new Error("The device restarted. Please teach it again.");
        return { ...job, unheard: true }; // a phone's connection comes and goes, and the task goes on
      });
    }
    await refresh().catch(() => {}); // the task's end must be told either way
    conclude(job, what);
    return job.state === "done";
  } finally {
    busy = false;
    $("job").hidden = true;
    update();
  }
}

function conclude({ state, report, error }, what) {
  if (state === "failed") return tell(`Nothing was learned. ${error}`, true);
  if (state === "cancelled") return tell("Cancelled. Nothing was changed.");
  if (!report.images) return tell("These photos were taught before. Nothing was changed.");
  const lines = [`Learned ${what} from ${counted(report.images, "photo")}.`];
  if (report.skipped.length)
    lines.push(`Could not read ${report.skipped.map((each) => each.path).join(", ")}.`);
  for (const { taken_for } of report.confusions.slice(0, 2))
    lines.push(`It looks much like “${taken_for}”: add photos that show the difference.`);
  tell(lines.join(" "));
}

$("name").oninput = update;
$("snap").onclick = async () => add([await camera.frame()]);
$("teach-choose").onclick = async () => add(await pick({ multiple: "" }));
$("lesson").onsubmit = async (event) => {
  event.preventDefault();
  const [files, typed] = [[...photos.keys()], $("name").value];
  camera.stop();
  if (await teach(files, spelt(typed.trim()))) {
    if ($("name").value === typed) $("name").value = "";
    files.forEach(remove);
  }
};
update();
