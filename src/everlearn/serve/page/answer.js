// An answer in words, and its three best guesses in order.

import { button, element, percent, quoted, showList, write } from "./ui.js";

// With `onPick`, each guess is a button. `changing` says that the answer may be out of date.
export function showAnswer(card, { label, score, unknown, top }, classCount, { onPick, changing }) {
  const sure = classCount > 1 ? `${percent(score)} sure, if it is one of the ${classCount} things taught` : "The only thing taught so far";
  const detail = unknown ? `Not like anything taught. The nearest is ${quoted(label)}.` : sure;
  const hasScores = classCount > 1 && !unknown && !changing;
  showWords(card, unknown ? "Unknown" : label, changing ? "Something has changed. It waits to see if that lasts." : detail);
  card.querySelector(".label").classList.toggle("unsure", unknown);
  showList(card.querySelector(".top"), classCount > 1 || onPick ? top : [], {
    key: (guess) => guess.label,
    make({ label }) {
      const row = onPick ? button("", () => onPick(label), { ariaLabel: `Teach it as ${label}` }) : element("div");
      row.append(element("bdi", {}, label), element("small"));
      return element("li", {}, row);
    },
    // A score is a share among the known things, so beside "unknown" it would only mislead.
    update({ firstChild: row }, guess) {
      write(row.lastChild, hasScores && percent(guess.score));
      row.style.setProperty("--score", `${hasScores ? 100 * guess.score : 0}%`);
    },
  });
}

export function showNoAnswer(card, title, detail) {
  showWords(card, title, detail);
  card.querySelector(".label").classList.add("unsure");
  card.querySelector(".top").replaceChildren();
}

function showWords(card, title, detail) {
  write(card.querySelector(".label"), title);
  write(card.querySelector(".detail"), detail);
}
