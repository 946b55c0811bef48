// The live camera, with a region dragged on its picture.
// Browsers offer a camera on localhost and HTTPS only; elsewhere a phone's own app serves.

import { element, pick } from "./ui.js";

const LEAST_SIDE = 0.08; // a smaller drag is a tap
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
    cameras.push(this);
    this.button.onclick = async () => {
      if (this.on) this.stop();
      else if (navigator.mediaDevices) await this.start();
      else await onPhotos(await pick({ capture: "environment" }));
    };
    this.whole.onclick = () => setRegion(null);
    this.video.onpointerdown = (event) => this.drag(event);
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
      throw new Error("The camera cannot be used. Allow it in the browser, or choose photos.");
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
    this.video.hidden = this.aim.hidden = !this.on;
    this.button.textContent = this.on ? "Stop camera" : "Use camera";
    this.outline(region);
    this.onChange();
  }

  outline(box) {
    this.box.hidden = this.whole.hidden = !(box && this.on);
    const [left, top, right, bottom] = box ?? [0, 0, 1, 1];
    this.box.style.inset = [top, 1 - right, 1 - bottom, left].map((at) => `${100 * at}%`).join(" ");
  }

  drag(down) {
    const { left, top, width, height } = this.video.getBoundingClientRect();
    const share = (value) => Math.min(1, Math.max(0, value));
    const place = (event) => [share((event.clientX - left) / width), share((event.clientY - top) / height)];
    const boxTo = (event) => {
      const [[x0, y0], [x1, y1]] = [place(down), place(event)];
      const box = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
      return Math.min(box[2] - box[0], box[3] - box[1]) < LEAST_SIDE ? region : box;
    };
    this.video.setPointerCapture(down.pointerId);
    this.video.onpointermove = (event) => this.outline(boxTo(event));
    this.video.onpointerup = (event) => setRegion(boxTo(event));
    this.video.onlostpointercapture = () => {
      this.video.onpointermove = this.video.onpointerup = null;
      this.outline(region);
    };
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
