import { connect } from "./device.js";
import { dropped } from "./files.js";
import "./history.js";
import "./known.js";
import * as lessons from "./lessons.js";
import "./live.js";
import { tell, tellFailure } from "./notices.js";
import * as recognise from "./recognise.js";
import "./review.js";
import { goTo, shown } from "./tabs.js";
import * as tasks from "./tasks.js";
import * as teach from "./teach.js";
import { keepFocus, settle } from "./ui.js";

// Whatever fails, in any handler, is said in one place.
addEventListener("unhandledrejection", (event) => tellFailure(event.reason));
// A picture in Review only changes its mark, and several are tapped in a row.
addEventListener("click", (event) => event.target.closest("button:not([aria-pressed])") && settle(), true);
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", async (event) => {
  event.preventDefault();
  const found = await dropped(event.dataTransfer);
  if (!found.length) return tell({ key: "left out", kind: "warning", text: "There are no photos in that." });
  if (shown === "recognise" && found.length === 1) return recognise.look(found);
  goTo("teach");
  await teach.add(found);
});

keepFocus();
connect();
const isNewTab = !sessionStorage.visited;
sessionStorage.visited = true;
tasks.resume().then(() => {
  const isWaiting = (lesson) => lessons.photosIn(lesson).length && !tasks.isTeaching(lesson);
  if (isNewTab && lessons.all().some(isWaiting)) tell({ kind: "warning", text: "Teach has photos from a page that was closed." });
});
