// The tab that is shown, which is in the address so that Back works, and the sensor that it is about.

import { choose, device, events, onChange } from "./device.js";
import { $, button, showList, write } from "./ui.js";

const links = new Map([...document.querySelectorAll("nav a")].map((link) => [link.hash.slice(1), link]));
const main = document.querySelector("main");
const [scrolled, listeners] = [{}, []];
export let shown = null;

export const onShow = (listener) => listeners.push(listener);

export function goTo(tab) {
  if (tab === shown) return;
  history.pushState(null, "", `#${tab}`);
  show();
}

function show() {
  if (!device.sensors) return;
  links.get("live").hidden = links.get("review").hidden = !device.sensors.length;
  let tab = location.hash.slice(1);
  if (links.get(tab)?.hidden !== false) {
    if (!device.known) return;
    tab = shown && !links.get(shown).hidden ? shown : firstTab();
    history.replaceState(null, "", `#${tab}`);
  }
  if (tab === shown) return;
  scrolled[shown] = main.scrollTop;
  shown = tab;
  for (const [name, link] of links) {
    link.ariaCurrent = name === tab ? "page" : "false";
    $(name).hidden = name !== tab;
  }
  write($("title"), links.get(tab).querySelector("span").textContent);
  showSensors();
  for (const listener of listeners) listener();
  main.scrollTop = scrolled[tab] ?? 0;
}

const firstTab = () => (device.sensors.length ? "live" : device.known.classes.length ? "recognise" : "teach");

function showSensors() {
  const sensors = device.sensors ?? [];
  const waiting = sensors.reduce((sum, each) => sum + each.to_review, 0);
  write($("waiting"), waiting && String(waiting));
  $("chooser").hidden = sensors.length < 2 || shown === "live";
  showList($("chooser"), sensors, {
    key: ({ name }) => name,
    make: ({ name }) => button(name, () => choose(name)),
    update(chip, { name, to_review }) {
      write(chip, shown === "review" && to_review ? `${name} (${to_review})` : name);
      chip.ariaPressed = name === device.sensor;
    },
  });
}

// Left to the browser, a link would also scroll to the section that has its name.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  goTo(link.hash.slice(1));
});
addEventListener("hashchange", show);
events.addEventListener("sensors", showSensors);
onChange(show);
onChange(showSensors);
