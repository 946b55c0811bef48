// Answers for a photo or the live camera, and correcting them.

import { Camera, jpeg, region } from "./camera.js";
import { call, change, device, NoAnswer, onChange, version } from "./device.js";
import { ask } from "./dialog.js";
import { meant, suggestions } from "./names.js";
import { tellFailure } from "./notices.js";
import * as photos from "./photos.js";
import * as task from "./task.js";
import { $, button, element, pause, pick, quoted, write } from "./ui.js";

const [PAUSE_MS, RETRY_MS] = [150, 2000];
const GRID_SIDE = 480;
let picture = null; // { file, box }: the still, or the frame that the answer shown is for
let asked = null; // the version and connection under which the still was last asked about
let [correcting, corrected] = []; // the file being taught, and the last as { file, name, version }
let turn = 0; // so that a late answer never replaces a newer one

export const camera = new Camera($("recognise"), {
  onPhotos: look,
  onChange() {
    clear();
    if (camera.on) watch(turn);
  },
});

function clear() {
  turn += 1;
  picture = asked = null;
  URL.revokeObjectURL($("still").src);
  $("still").hidden = true;
  hideAnswer();
  update();
}

function hideAnswer() {
  $("answer").hidden = $("patches").hidden = true;
}

export async function look(files) {
  const [file] = await photos.onlyPhotos(files);
  if (file) holdStill({ file });
}

function holdStill(still) {
  camera.stop();
  picture = still;
  Object.assign($("still"), { src: URL.createObjectURL(still.file), hidden: false });
  update();
}

// A still is asked about again whenever the model has changed, or the device is back.
function update() {
  const taught = device.known?.classes.length;
  invite();
  for (const each of $("corrections").querySelectorAll("button")) each.disabled = task.busy();
  const now = `${version()} ${device.connection}`;
  if (camera.on || !picture || now === asked) return;
  [asked, turn] = [now, turn + 1];
  hideAnswer();
  if (taught && device.connection === "open") askAbout(picture, turn);
}

async function askAbout(still, own) {
  invite("Looking…");
  try {
    await predict(still, own);
  } catch (error) {
    if (error.status !== 429) tellUnlessLost(error);
    else if (await pause(RETRY_MS).then(() => own === turn)) return askAbout(still, own);
  }
  if (own === turn) invite();
}

function invite(text) {
  const idle = !camera.on && !picture && "Show it something, and it will say what it is.";
  write($("invitation"), text ?? (device.known?.classes.length === 0 ? "Teach it something first." : idle));
}

const tellUnlessLost = (error) => error instanceof NoAnswer || tellFailure(error);

async function watch(own) {
  while (own === turn) {
    try {
      if (device.known?.classes.length === 0) hideAnswer();
      // An answer must not move from under a finger, nor behind a question about it.
      else if (!document.hidden && !$("corrections").matches(":active"))
        await predict({ file: await camera.frame(), box: region }, own);
    } catch (error) {
      if (own !== turn) return;
      hideAnswer();
      if (error.status !== 429) tellUnlessLost(error);
      await pause(RETRY_MS);
    }
    await pause(PAUSE_MS);
  }
}

async function predict(shown, own) {
  const query = new URLSearchParams({ attention: true, top: 3, ...(shown.box && { region: shown.box }) });
  const answer = await call(`predict?${query}`, { method: "POST", body: shown.file });
  if (own !== turn || (camera.on && $("corrections").matches(":active"))) return;
  const [{ label, score, unknown, top, attention }] = answer.predictions;
  const taught = device.known.classes.length;
  picture = shown;
  write($("label"), unknown ? "Unknown" : label);
  $("detail").textContent = unknown
    ? `Not like anything taught. The nearest is ${quoted(label)}.`
    : taught > 1
      ? `${percent(score)} sure, if it is one of the ${taught} things taught`
      : "The only thing taught so far";
  offer(top);
  $("answer").hidden = false;
  draw(attention);
}

const percent = (score) => `${Math.floor(Math.min(100 * score, 99))}%`;

// The buttons stay and only their words change, so that the live camera does not take the focus.
// Nor do the same three change places from frame to frame.
function offer(top) {
  const buttons = $("top").children;
  const place = ({ label }) => [...buttons].findIndex((each) => each.value === label);
  if (camera.on && top.every((each) => place(each) >= 0)) top.sort((a, b) => place(a) - place(b));
  while (buttons.length < top.length) $("top").append(button("", null, { disabled: task.busy() }));
  while (buttons.length > top.length) $("top").lastChild.remove();
  top.forEach(({ label, score }, place) => {
    buttons[place].replaceChildren(element("span", {}, label), element("small", {}, percent(score)));
    buttons[place].value = label;
    buttons[place].ariaLabel = `Teach it as ${label}`;
    buttons[place].onclick = () => correct(picture, label);
  });
}

// Patches stay bright as far as the model attends to them.
function draw(attention) {
  const canvas = Object.assign($("patches"), { width: GRID_SIDE, height: GRID_SIDE });
  canvas.hidden = !attention || !$("looking").checked;
  if (!attention) return;
  const [left, top, right, bottom] = attention.box.map((edge) => edge * GRID_SIDE);
  const [context, side] = [canvas.getContext("2d"), attention.patches.length];
  const x = (column) => Math.round(left + (column * (right - left)) / side);
  const y = (row) => Math.round(top + (row * (bottom - top)) / side);
  // A few patches take most of the attention, and would leave the rest black.
  const scores = attention.patches.flat().sort((first, second) => first - second);
  const bright = scores[Math.floor(0.85 * scores.length)] || 1;
  context.fillStyle = "rgb(0 0 0 / 0.6)";
  context.fillRect(0, 0, GRID_SIDE, GRID_SIDE);
  context.globalCompositeOperation = "destination-out";
  attention.patches.forEach((patches, row) =>
    patches.forEach((score, column) => {
      context.fillStyle = `rgb(0 0 0 / ${Math.min(1, score / bright)})`;
      context.fillRect(x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row));
    }),
  );
}

async function correct({ file, box }, name) {
  const last = corrected?.file === file && corrected.version === version() && corrected;
  if (last && last.name !== name) {
    const detail = `It was just taught as ${quoted(last.name)}. That will be taken back.`;
    if (!(await ask(`Teach it as ${quoted(name)} instead?`, [["Teach", true]], { detail }))) return;
    await change("undo", last.version);
  }
  correcting = file;
  if (box) {
    const whole = await createImageBitmap(file);
    file = await jpeg(whole, whole.width, whole.height, box);
  }
  if (!task.busy()) await task.teach([photos.add(file, { cropped: Boolean(box), gathered: false })], name);
  correcting = null;
}

onChange(update);
task.events.addEventListener("change", update);
task.events.addEventListener("learned", ({ detail }) => {
  if (detail.version) corrected = { file: correcting, ...detail };
});
$("looking").onchange = () => ($("patches").hidden = !$("looking").checked);
$("recognise-choose").onclick = async () => look(await pick({}));
$("correct").onclick = async () => {
  const wrong = picture;
  if (camera.on) holdStill(wrong);
  const name = await ask("What is this really?", [["Teach"]], {
    typed: "",
    suggest: suggestions,
    accept: (typed) => meant(typed, { confirmNew: true }),
  });
  if (name) await correct(wrong, name);
};
