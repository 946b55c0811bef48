// Pictures that the device holds. Each needs the token, so it is fetched and not linked.

import { insist } from "./device.js";
import { element } from "./ui.js";

export function keptPicture(id, sensor) {
  const image = element("img", { alt: "" });
  insist(`pictures/${id}`, { sensor }).then((blob) => showBlob(image, blob), () => (image.alt = "Gone"));
  return image;
}

// The browser keeps what it has drawn, so the address can be let go at once.
export function showBlob(image, blob) {
  return new Promise((resolve) => {
    image.onload = image.onerror = () => resolve(URL.revokeObjectURL(image.src));
    image.src = URL.createObjectURL(blob);
  });
}
