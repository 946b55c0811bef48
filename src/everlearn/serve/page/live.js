// Each sensor's picture and answer, its region, and teaching what it sees.

import { showAnswer, showNoAnswer } from "./answer.js";
import { signature } from "./changes.js";
import { call, choose, device, events, insist, onChange, refresh, version } from "./device.js";
import { ask } from "./dialog.js";
import { onDrag, onHold, outline } from "./gestures.js";
import { askName } from "./names.js";
import { clearOutcomes, tell, withdraw } from "./notices.js";
import { keptPicture, showBlob } from "./pictures.js";
import { onShow, shown } from "./tabs.js";
import { teachPictures } from "./tasks.js";
import { $, copyOf, counted, element, pause, showList, write } from "./ui.js";

const [PICTURE_MS, TOLD_MS] = [200, 3000];
const MOST_SHOWN = 10;

const stateOf = (sensor) => device.sensors.find(({ name }) => name === sensor);
const isWatched = (state) => state?.has_picture && device.connection === "open";

function show() {
  if (shown === "live") showList($("sensors"), device.sensors, { key: ({ name }) => name, make: newCard, update });
}

function newCard({ name }) {
  const card = copyOf("sensor");
  const [stage, aiming, hold] = [".stage", ".aiming", ".hold"].map((part) => card.querySelector(part));
  card.querySelector("h2").textContent = card.ariaLabel = name;
  const draw = (region) => {
    card.dragged = region;
    show();
  };
  const aim = (isAimed) => {
    stage.classList.toggle("aimed", isAimed);
    aiming.textContent = isAimed ? "Now drag on the picture" : "Choose area";
  };
  onDrag(stage, draw, (region) => {
    aim(false);
    draw(region);
    return region && moveRegion(name, region).finally(() => draw(null));
  });
  // Otherwise a finger that moves up or down scrolls the page.
  aiming.onclick = () => aim(!stage.classList.contains("aimed"));
  card.querySelector(".whole").onclick = () => moveRegion(name, [0, 0, 1, 1]);
  card.querySelector(".earlier").onclick = () => moveRegion(name, stateOf(name).earlier_region);
  card.querySelector(".recurring").onclick = () => void choose(name);
  const count = (text) => (hold.lastChild.textContent = text);
  const take = async (number) => {
    count(counted(number, "picture"));
    return (await call("pictures", { method: "POST", sensor: name })).id;
  };
  onHold(hold, take, (pictures, isScroll) => {
    count("what it sees now");
    return pictures.length && (isScroll ? dismiss : nameAndTeach)(name, pictures);
  });
  pause(0).then(() => followPicture(card, name));
  return card;
}

function update(card, state) {
  const part = (name) => card.querySelector(name);
  const { answer, class_count, recurring } = state;
  const isLive = isWatched(state);
  if (device.connection !== "open") showNoAnswer(card, "No answer");
  else if (!answer) showNoAnswer(card, "Starting…");
  else if (!isLive) showNoAnswer(card, "No picture", `Check that the camera is on and connected. ${sentence(answer.error ?? "")}`);
  else if (!class_count) showNoAnswer(card, "Nothing taught yet", "Drag over the part that matters. Then hold the button, and name what it sees.");
  else if (answer.error) showNoAnswer(card, "No answer", sentence(answer.error));
  else showAnswer(card, answer, class_count, { changing: state.changing });

  // An old picture must not pass for a live one.
  if (!isLive) part("img").hidden = true;
  part(".blank").hidden = !part("img").hidden;
  outline(part(".region"), card.dragged ?? state.region);
  part(".whole").hidden = !state.region;
  part(".earlier").hidden = !state.earlier_region;
  part(".hold").disabled = part(".aiming").disabled = !isLive;
  write(part(".problem"), state.problem);
  write(part(".recurring"), recurring && `The same unknown thing has come ${recurring} times. Name it in Review.`);
}

const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1)}.`;

async function followPicture(card, sensor) {
  const image = card.querySelector("img");
  while (card.isConnected) {
    const rest = pause(PICTURE_MS);
    const isWanted = shown === "live" && !document.hidden && isWatched(stateOf(sensor));
    const blob = isWanted && (await call("picture", { sensor }).catch(() => null));
    if (blob) await showBlob(image, blob);
    if (blob) card.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
    if (image.hidden !== !blob) {
      image.hidden = !blob;
      show();
    }
    await rest;
  }
}

async function moveRegion(sensor, region) {
  const detail = "It knows each thing only in the area where it was taught, so you may have to teach them again. The pictures in Review go.";
  if (stateOf(sensor).class_count && !(await ask("Look at this area from now on?", [["Change the area", true]], { detail }))) return;
  clearOutcomes();
  const say = (kind, text) => tell({ sensor, key: "area", kind, text });
  try {
    await insist("region", { sensor, json: { region, by: signature() } }, () => say("pending", "Saving the area once the device answers…"));
    say("good", "The area is saved.");
    setTimeout(() => withdraw("area", "good"), TOLD_MS); // on a phone it takes the room of the next step's button
  } catch (error) {
    say("failure", `The area was not saved. ${error.message}`);
  }
  await refresh();
}

async function nameAndTeach(sensor, ids) {
  await choose(sensor);
  const step = Math.ceil(ids.length / MOST_SHOWN);
  const pictures = ids.filter((_, at) => at % step === 0).map((id) => element("li", {}, keptPicture(id, sensor)));
  const seen = version();
  const name = await askName("What is this?", `Teach ${counted(ids.length, "picture")}`, { pictures });
  if (name) await teachPictures(ids, name, seen);
  else await dismiss(sensor, ids);
}

const dismiss = (sensor, pictures) => call("dismiss", { sensor, json: { pictures } });

events.addEventListener("sensors", show);
onChange(show);
onShow(show);
