// Dragging a region on a picture, and holding a button down.

import { pause } from "./ui.js";

const LEAST_SIDE = 0.03; // a smaller drag is a tap
const [HOLD_MS, MOST_IN_A_HOLD] = [250, 60];
const SCROLL_MS = 600; // a finger that moves off sooner meant to scroll

// A region is left, top, right and bottom as shares of the picture, or null.
export function outline(box, region) {
  box.hidden = !region;
  const [left, top, right, bottom] = region ?? [0, 0, 1, 1];
  box.style.inset = [top, 1 - right, 1 - bottom, left].map((at) => `${100 * at}%`).join(" ");
}

// `onMove` gets the region so far. `onEnd` gets the last, or null after a tap or a scroll.
export function onDrag(picture, onMove, onEnd) {
  picture.onpointerdown = (down) => {
    if (down.button) return;
    const { left, top, width, height } = picture.getBoundingClientRect();
    const share = (value) => Math.min(1, Math.max(0, value));
    const place = (event) => [share((event.clientX - left) / width), share((event.clientY - top) / height)];
    const regionTo = (event) => {
      const [[x0, y0], [x1, y1]] = [place(down), place(event)];
      const region = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
      return Math.min(region[2] - region[0], region[3] - region[1]) < LEAST_SIDE ? null : region;
    };
    const end = (region) => {
      picture.onpointermove = picture.onpointerup = picture.onpointercancel = null;
      onEnd(region);
    };
    picture.setPointerCapture(down.pointerId);
    picture.onpointermove = (event) => onMove(regionTo(event));
    picture.onpointerup = (event) => end(regionTo(event));
    picture.onpointercancel = () => end(null);
  };
}

// `take` is called four times a second while the button is down.
// `onEnd` gets its results, and whether the press was only the start of a scroll.
export function onHold(button, take, onEnd) {
  let [isDown, isTaking, isScroll, pressed] = [false, false, false, 0];

  async function press(stays) {
    [isDown, isScroll, pressed] = [stays, false, performance.now()];
    if (isTaking) return;
    isTaking = button.classList.toggle("held", true);
    const taken = [];
    try {
      do taken.push((await Promise.all([take(taken.length + 1), pause(HOLD_MS)]))[0]);
      while (isDown && !button.hidden && taken.length < MOST_IN_A_HOLD);
    } finally {
      isTaking = button.classList.toggle("held", false);
      onEnd?.(taken, isScroll);
    }
  }

  const isPress = (event) => [" ", "Enter"].includes(event.key);
  button.onpointerdown = (event) => {
    if (event.button || button.disabled) return;
    button.setPointerCapture(event.pointerId); // the page may move under the finger
    return press(true);
  };
  button.onkeydown = (event) => {
    if (!isPress(event)) return;
    event.preventDefault();
    if (!event.repeat) return press(true);
  };
  button.onkeyup = (event) => {
    if (isPress(event)) event.preventDefault(); // or Firefox would click as well
    isDown = false;
  };
  button.onpointerup = button.onblur = () => void (isDown = false);
  button.onpointercancel = () => void ([isDown, isScroll] = [false, performance.now() - pressed < SCROLL_MS]);
  button.onclick = (event) => event.detail || press(false); // from a screen reader, with no press
  button.oncontextmenu = (event) => event.preventDefault(); // which a long touch would open
}
