// Shared by the suite pages: element creation, dialogs, and validation errors beside their fields.
"use strict";

/** A string child becomes text, never markup. False and undefined children are skipped. */
function createElement(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const pluralize = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const withQuery = (path, query) => `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value != null))}`;

/** Navigates to `url` (or reloads if there is none), and shows `text` as a toast on the new page. */
function navigateWithToast(text, url, kind = "pass") {
  sessionStorage.setItem("rig-toast", JSON.stringify([text, kind]));
  if (url) location.assign(url);
  else location.reload();
}

if (sessionStorage.getItem("rig-toast")) showToast(...JSON.parse(sessionStorage.getItem("rig-toast")));
sessionStorage.removeItem("rig-toast");

const FieldErrors = {
  clear(container) {
    for (const note of container.querySelectorAll("[data-mistake]")) note.remove();
    for (const field of container.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
  },

  /** Returns the field or group whose key path is the longest prefix of `place`. A plain field's path is its name. */
  findClosestField(form, place) {
    let [closest, depth] = [null, 0];
    for (const element of form.querySelectorAll("input, select, textarea, [data-group]")) {
      const elementPath = element.getPath?.() ?? [element.name];
      const isPrefix = elementPath.every((part, index) => part === place[index]) && !element.closest("[hidden]");
      if (isPrefix && elementPath.length > depth) [closest, depth] = [element, elementPath.length];
    }
    return closest;
  },

  /** Returns the first invalid field, and the messages of the errors that match no field. */
  show(form, error) {
    const formErrors = error.responseBody?.fields ? [] : [error.message];
    for (const [index, { place, problem }] of (error.responseBody?.fields ?? []).entries()) {
      const element = FieldErrors.findClosestField(form, place);
      if (!element) {
        const parentPath = place.slice(0, -1).map((part) => (typeof part === "number" ? part + 1 : part));
        formErrors.push([...parentPath, problem].join(" › "));
        continue;
      }
      // Drop the setting's name, which the label shows, and the advice on YAML quotes.
      const isExactField = !element.matches("[data-group]") || element.getPath().length === place.length;
      const message = isExactField ? problem.replace(/^\w+: |, in quotes(?=\.$)/g, "").replace(/^./, (first) => first.toUpperCase()) : problem;
      const note = createElement("small.problem", { id: `mistake-${index}` }, message);
      note.dataset.mistake = "";
      element.ariaInvalid = "true";
      element.setAttribute("aria-describedby", note.id);
      (element.closest(".field, [data-group]") ?? element.parentElement).append(note);
    }
    return [form.querySelector("[aria-invalid]"), formErrors];
  },
};

/** Handlers by dialog name: `open(form, button)` and `send(form)`. */
const Dialogs = {};

function showDialog(name, button) {
  dialog.replaceChildren(document.getElementById(`dialog-${name}`).content.cloneNode(true));
  Dialogs[name].open?.(dialog.firstElementChild, button);
  dialog.showModal();
}

/** Runs `send` unless the form is busy, and shows any errors on the form. */
async function submitDialog(form, send) {
  if (form.ariaBusy === "true") return;
  const formErrorElement = form.querySelector("[data-general]");
  FieldErrors.clear(form);
  [form.ariaBusy, formErrorElement.textContent] = ["true", ""];
  try {
    await send(form);
  } catch (error) {
    const [first, formErrors] = FieldErrors.show(form, error);
    formErrorElement.textContent = formErrors.join("\n");
    first?.focus();
  } finally {
    form.ariaBusy = null;
  }
}

addEventListener("click", ({ target }) => {
  const button = target.closest("[data-open]");
  if (button) showDialog(button.dataset.open, button);
});

addEventListener("submit", (event) => {
  if (!event.target.dataset.does) return;
  event.preventDefault();
  submitDialog(event.target, Dialogs[event.target.dataset.does].send);
});
