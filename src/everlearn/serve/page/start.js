// It is in the oldest JavaScript, so that a browser that cannot run the page is told so.
// What it looks for came last of all that the page needs, in Safari, Firefox or Chrome.

if (
  window.HTMLDialogElement &&
  window.BroadcastChannel &&
  "ariaLabel" in Element.prototype &&
  CSS.supports("aspect-ratio", "1")
) {
  var page = document.createElement("script");
  page.type = "module";
  page.src = "main.js";
  document.head.appendChild(page);
} else {
  document.querySelector("nav").hidden = document.querySelector("main").hidden = true;
  document.getElementById("outdated").hidden = false;
}
