// Small helpers for the page's elements. Names are only ever set as text, never as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function tell(text = "", bad = false) {
  Object.assign($("message"), { textContent: text, hidden: !text, className: bad ? "bad" : "" });
  if (text) $("message").scrollIntoView({ block: "nearest" });
}

// Resolves to the text typed, to true if none was asked for, or to null if dismissed.
export function ask(question, action, { value, names = false, secret = false } = {}) {
  const [dialog, reply, typed] = [$("dialog"), $("reply"), value !== undefined];
  $("question").textContent = question;
  $("confirm").textContent = action;
  Object.assign(reply, { hidden: !typed, required: typed, value: value ?? "" });
  reply.type = secret ? "password" : "text";
  reply.setAttribute("list", names ? "names" : "");
  $("dismiss").onclick = () => dialog.close();
  dialog.returnValue = "";
  dialog.showModal();
  reply.select();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? !typed || reply.value.trim() || null : null);
  });
}

export function pick(properties) {
  const input = element("input", { type: "file", accept: "image/*", hidden: true });
  for (const [name, value] of Object.entries(properties)) input.setAttribute(name, value);
  document.body.append(input); // Safari drops the choice of an input that is in no page
  return new Promise((resolve) => {
    input.onchange = input.oncancel = () => {
      resolve([...input.files]);
      input.remove();
    };
    input.click();
  });
}
