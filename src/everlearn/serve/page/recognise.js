// Answers for a photo or the browser's camera, and correcting them.

import { showAnswer } from "./answer.js";
import { Camera, jpeg, region } from "./camera.js";
import { relabel } from "./changes.js";
import { call, device, NoAnswer, onChange, version } from "./device.js";
import { onlyPhotos, pick } from "./files.js";
import * as lessons from "./lessons.js";
import { askName } from "./names.js";
import { teachLesson } from "./tasks.js";
import { $, pause, write } from "./ui.js";

const [PAUSE_MS, RETRY_MS] = [150, 2000];
const GRID_SIDE = 480;
// { file, box, taught }: the still, or the frame that the answer shown is for.
// `taught` resolves to the id of the task that has it, if any, once its corrections have ended.
let picture = null;
let asked = null; // the version and connection under which the still was last asked about
let turn = 0; // so that a late answer never replaces a newer one

const camera = new Camera($("recognise"), {
  onPhotos: look,
  onChange() {
    turn += 1;
    picture = asked = null;
    URL.revokeObjectURL($("still").src);
    $("still").hidden = true;
    hideAnswer();
    update();
    if (camera.on) watch(turn);
  },
});

function hideAnswer() {
  $("answer").hidden = $("patches").hidden = true;
}

export async function look(found) {
  const [photo] = await onlyPhotos(found);
  if (photo) holdStill({ file: photo.file });
}

function holdStill(still) {
  camera.stop();
  picture = still;
  Object.assign($("still"), { src: URL.createObjectURL(still.file), hidden: false });
  camera.stage.hidden = false;
  update();
}

// A still is asked about again whenever the model has changed, or the device is back.
function update() {
  invite();
  const now = `${version()} ${device.connection}`;
  if (camera.on || !picture || now === asked) return;
  [asked, turn] = [now, turn + 1];
  if (device.known?.classes.length && device.connection === "open") askAbout(picture, turn);
  else hideAnswer();
}

async function askAbout(still, own) {
  if ($("answer").hidden) invite("Looking…");
  while (own === turn && !(await predict(still, own))) await pause(RETRY_MS);
  if (own === turn) invite();
}

function invite(text) {
  const idle = !camera.on && !picture && "Show it something, and it will say what it is.";
  write($("invitation"), text ?? (device.known?.classes.length === 0 ? "Teach it something first." : idle));
}

// An answer must not move from under a finger, nor from under a mouse that is on its way to it.
const isPointedAt = () => $("corrections").matches(matchMedia("(hover: hover)").matches ? ":hover" : ":active");

async function watch(own) {
  while (own === turn) {
    if (device.known?.classes.length === 0) hideAnswer();
    else if (!document.hidden && !isPointedAt()) {
      const frame = { file: await camera.frame(), box: region };
      if (!(await predict(frame, own)) || camera.refusal.textContent) await pause(RETRY_MS);
    }
    await pause(PAUSE_MS);
  }
}

// Resolves to false if the same may succeed later.
async function predict(shown, own) {
  const query = { attention: true, top: 3, ...(shown.box && { region: shown.box }) };
  let answer;
  try {
    [answer] = (await call("predict", { method: "POST", query, body: shown.file })).predictions;
  } catch (error) {
    const isPassing = error.status === 429 || error instanceof NoAnswer;
    if (own !== turn) return true;
    hideAnswer();
    write(camera.refusal, !isPassing && error.message.replace("the body", "that file"));
    return !isPassing;
  }
  if (own !== turn || (camera.on && picture && isPointedAt())) return true;
  picture = shown;
  write(camera.refusal);
  showAnswer($("answer"), answer, device.known.classes.length, { onPick: (name) => correct(frozen(), name) });
  $("answer").hidden = false;
  draw(answer.attention);
  return true;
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

// The camera stops at the picture that is corrected, so that a second tap is about the same one.
function frozen() {
  const still = picture;
  if (camera.on) {
    holdStill(still);
    $("answer").hidden = false; // it holds for this picture, and has the focus
  }
  return still;
}

// A second name for one picture replaces the first.
function correct(still, name, seen) {
  const earlier = still.taught ?? Promise.resolve();
  const ended = earlier.then(async (id) => {
    const entry = device.history.find((each) => id && each.id === id && !each.forgotten.length);
    if (!entry) return (await teachLesson(await lessonOf(still), name, seen))?.id;
    const [label] = Object.keys(entry.classes);
    if (label !== name) await relabel(id, label, name);
    return id;
  });
  still.taught = ended.catch(() => earlier);
  return ended;
}

async function lessonOf({ file, box }) {
  if (box) {
    const whole = await createImageBitmap(file);
    file = await jpeg(whole, whole.width, whole.height, box);
  }
  const lesson = lessons.begin({ isCorrection: true });
  lessons.add(lesson, [file], { cropped: Boolean(box) });
  return lesson;
}

onChange(update);
$("looking").onchange = () => ($("patches").hidden = !$("looking").checked);
$("recognise-choose").onclick = async () => look(await pick({}));
$("correct").onclick = async () => {
  const [still, seen] = [frozen(), version()];
  const name = await askName("What is this really?", "Teach");
  if (name) await correct(still, name, seen);
};
