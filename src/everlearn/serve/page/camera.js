// The live camera. Browsers offer it on localhost and HTTPS only; elsewhere a phone's own app serves.

import { element, pick } from "./ui.js";

export class Camera {
  constructor(video, button, { onPhotos, onChange }) {
    Object.assign(this, { video, button, onChange });
    button.onclick = async () => {
      if (this.on) this.stop();
      else if (navigator.mediaDevices) await this.start();
      else await onPhotos(await pick({ capture: "environment" }));
    };
  }

  get on() {
    return Boolean(this.video.srcObject);
  }

  async start() {
    this.button.disabled = true;
    try {
      const wanted = { video: { facingMode: "environment" } };
      this.video.srcObject = await navigator.mediaDevices.getUserMedia(wanted);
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
    this.video.hidden = !this.on;
    this.button.textContent = this.on ? "Stop camera" : "Use camera";
    this.onChange();
  }

  frame() {
    const canvas = element("canvas", { width: this.video.videoWidth, height: this.video.videoHeight });
    canvas.getContext("2d").drawImage(this.video, 0, 0);
    return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
  }
}
