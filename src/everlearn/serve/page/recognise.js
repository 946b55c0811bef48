// Predictions for a photo or the live camera, and correcting them.

import { call, upload } from "./api.js";
import { Camera } from "./camera.js";
import { classes, spelt } from "./known.js";
import { teach } from "./teach.js";
import { $, ask, pause, pick, tell } from "./ui.js";

const [PAUSE_MS, RETRY_MS] = [150, 3000];
const GRID_SIDE = 480;
let picture = null; // the one that the answer shown is for
let turn = 0; // so that a late answer never replaces a newer one

export const camera = new Camera($("live"), $("recognise-camera"), {
  onPhotos: look,
  onChange() {
    clear();
    if (camera.on) watch(turn);
  },
});

function clear() {
  turn += 1;
  URL.revokeObjectURL($("still").src);
  $("still").hidden = $("answer").hidden = $("patches").hidden = true;
  $("stage").hidden = !camera.on;
  $("invitation").hidden = camera.on;
}

export async function look([file]) {
  if (!file) return;
  camera.stop();
  tell();
  $("still").src = URL.createObjectURL(file);
  $("still").hidden = $("stage").hidden = false;
  $("invitation").hidden = true;
  return predict(file, turn);
}

async function watch(mine) {
  while (mine === turn) {
    try {
      if (!document.hidden) await predict(await camera.frame(), mine);
    } catch (error) {
      if (mine !== turn) return;
      tell(error.message, true);
      $("answer").hidden = $("patches").hidden = true;
      await pause(RETRY_MS);
      if (mine === turn) tell();
    }
    await pause(PAUSE_MS);
  }
}

// What was taught or forgotten since may have changed the answer.
export function lookAgain() {
  if (picture && !$("answer").hidden) return classes.length ? look([picture]) : clear();
}

async function predict(photo, mine) {
  const answer = await call("predict?attention=true", "POST", upload([photo]));
  if (mine !== turn) return;
  const [{ label, score, unknown, attention }] = answer.predictions;
  picture = photo;
  $("label").textContent = unknown ? "Unknown" : label;
  $("detail").textContent = unknown
    ? `Not like anything taught. The nearest is “${label}”.`
    : classes.length > 1
      ? `${Math.floor(Math.min(100 * score, 99))}% sure`
      : "The only thing taught so far";
  $("correct").textContent = unknown ? "Teach this picture" : "Wrong? Teach this picture";
  $("answer").hidden = false;
  draw(attention);
  return unknown ? null : label;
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

$("looking").onchange = () => ($("patches").hidden = !$("looking").checked);
$("recognise-choose").onclick = async () => look(await pick({}));
$("correct").onclick = async () => {
  const wrong = picture;
  if (camera.on) await look([wrong]); // hold it still
  const typed = await ask("What is this really?", "Teach", { value: "", names: true });
  if (!typed) return;
  const [name, mine] = [spelt(typed), turn];
  if (!(await teach([wrong], name))) return;
  const now = await predict(wrong, mine);
  if (now !== undefined && now !== name)
    tell(`Learned, but one picture was not enough. Add more photos of “${name}” under Teach.`);
};
