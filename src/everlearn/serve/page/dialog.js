// Questions to the user, one at a time.

import { button, copyOf, settle, write } from "./ui.js";

// `answers` are pairs of a button's text and its value. Resolves to that value, or to null.
// With `danger`, they remove something.
// With `typed`, there is a field too: `suggest` gives buttons for its text, and `accept` makes the
// result of it. If that fails or gives nothing, the question stays, with the text as it was.
export function ask(question, answers, { detail, pictures = [], danger, typed, suggest, accept } = {}) {
  const dialog = copyOf("dialog");
  const [title, more, strip, field, suggestions, refusal, choices] = dialog.firstElementChild.children;
  let [result, resting] = [null, false];

  async function answer(value) {
    if (resting) return;
    resting = choices.toggleAttribute("inert", true); // what has been sent cannot be cancelled
    write(refusal);
    try {
      result = accept ? await accept(value ?? field.value.trim()) : value;
      if (result) dialog.close();
    } catch (error) {
      write(refusal, error.message);
    }
    resting = choices.toggleAttribute("inert", false);
    if (dialog.open) field.focus();
  }

  function offer() {
    const names = suggest?.(field.value) ?? [];
    suggestions.replaceChildren(...names.map((name) => button(name, () => answer(name))));
  }

  title.textContent = dialog.ariaLabel = field.ariaLabel = question;
  write(more, detail);
  strip.append(...pictures);
  Object.assign(field, { hidden: typed === undefined, value: typed ?? "", oninput: offer });
  field.required = !field.hidden;
  offer();
  choices.append(
    button("Cancel", () => dialog.close()),
    ...answers.map(([text, value]) =>
      button(text, () => field.reportValidity() && answer(value), { className: danger ? "main danger" : "main" }),
    ),
  );
  dialog.firstElementChild.onsubmit = (event) => {
    event.preventDefault();
    answer();
  };
  dialog.oncancel = () => !resting;
  document.body.append(dialog);
  dialog.showModal();
  field.select();
  settle();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(result ?? null);
    };
  });
}
