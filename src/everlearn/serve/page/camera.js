// The browser's own camera, with a region dragged on its picture.
// Browsers offer a camera on localhost and HTTPS only; elsewhere a phone's own app serves.

import { pick } from "./files.js";
import { onDrag, outline } from "./gestures.js";
import { onShow } from "./tabs.js";
import { element, write } from "./ui.js";

const cameras = [];

// Left, top, right and bottom as shares, or null. Teaching and recognising must see the same.
export let region = JSON.parse(sessionStorage.region ?? "null");

function setRegion(box) {
  region = box;
  sessionStorage.region = JSON.stringify(box);
  for (const camera of cameras) camera.outline(box);
}

export class Camera {
  constructor(section, { onPhotos, onChange }) {
    const part = (name) => section.querySelector(name);
    Object.assign(this, { video: part("video"), button: part(".camera"), onChange });
    Object.assign(this, { box: part(".region"), aim: part(".aim"), whole: part(".whole") });
    Object.assign(this, { stage: part(".stage"), refusal: part(".refusal") });
    cameras.push(this);
    this.button.onclick = async () => {
      if (this.on) this.stop();
      else if (navigator.mediaDevices) await this.start();
      else await onPhotos(await pick({ capture: "environment" }));
    };
    this.whole.onclick = () => setRegion(null);
    onDrag(this.video, (box) => this.outline(box ?? region), (box) => setRegion(box ?? region));
    onShow(() => this.on && this.stop());
  }

  get on() {
    return Boolean(this.video.srcObject);
  }

  async start() {
    this.button.disabled = true;
    try {
      const wanted = { video: { facingMode: "environment", width: { ideal: 1280 } } };
      this.video.srcObject = await navigator.mediaDevices.getUserMedia(wanted);
      this.video.srcObject.getVideoTracks()[0].onended = () => this.stop(); // or its last frame would stay
      await this.video.play();
    } catch {
      this.stop();
      return write(this.refusal, "The camera cannot be used. Allow it in the browser, or choose photos.");
    } finally {
      this.button.disabled = false;
    }
    if (this.button.offsetParent) this.show();
    else this.stop(); // the user has moved on while it started
  }

  stop() {
    this.video.srcObject?.getTracks().forEach((track) => track.stop());
    this.video.srcObject = null;
    this.show();
  }

  show() {
    this.stage.hidden = this.video.hidden = this.aim.hidden = !this.on;
    write(this.refusal);
    this.button.textContent = this.on ? "Stop camera" : "Use camera";
    this.outline(region);
    this.onChange();
  }

  outline(box) {
    outline(this.box, this.on ? box : null);
    this.whole.hidden = this.box.hidden;
  }

  frame(box) {
    return jpeg(this.video, this.video.videoWidth, this.video.videoHeight, box);
  }
}

export function jpeg(picture, fullWidth, fullHeight, box) {
  const [left, top, right, bottom] = box ?? [0, 0, 1, 1];
  const [width, height] = [(right - left) * fullWidth, (bottom - top) * fullHeight].map(Math.round);
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").drawImage(picture, -Math.round(left * fullWidth), -Math.round(top * fullHeight));
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
}
