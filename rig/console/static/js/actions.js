// Declarative actions for buttons and forms, configured by data attributes.
//   data-api="POST /api/…"  a button sends its data-body, and a form its fields, as JSON. Optional attributes:
//     data-confirm="TEXT"     a confirmation to show first
//     data-toast="TEXT"       a toast to show on success
//     data-then="URL"         a redirect on success, with {name} filled from the response. Default: refreshPage()
//     On success it fires `rig-done`, with `body` and `responseBody`
//   data-dialog="URL"       loads the URL into the dialog. A field adds its own name and value to the query
//   data-close              closes the dialog
//   data-all="NAME"         a checkbox that toggles all checkboxes with that name
//   data-filters            a form that is sent, as a query, whenever it changes. A typed date waits for Enter
"use strict";

const dialog = document.querySelector("#dialog");

/** A name that ends in [] yields an array, and a single checkbox a boolean. Empty fields are omitted. */
function getFormValues(form) {
  const values = {};
  for (const { name, type, value, checked, disabled } of form.elements) {
    if (!name || disabled) continue;
    const hasValue = ["checkbox", "radio"].includes(type) ? checked : value !== "";
    const parsedValue = type === "number" ? Number(value) : value;
    if (name.endsWith("[]")) (values[name.slice(0, -2)] ??= []).push(...(hasValue ? [parsedValue] : []));
    else if (type === "checkbox") values[name] = checked;
    else if (hasValue) values[name] = parsedValue;
  }
  return values;
}

async function submitAction(element, body) {
  const { dataset } = element;
  if (element.ariaBusy === "true" || (dataset.confirm && !confirm(dataset.confirm))) return;
  const errorElement = element.querySelector(".problem");
  element.ariaBusy = "true";
  try {
    const responseBody = await callApi(...dataset.api.split(" "), body);
    if (errorElement) errorElement.textContent = "";
    if (dialog.contains(element)) dialog.close();
    element.dispatchEvent(new CustomEvent("rig-done", { bubbles: true, detail: { responseBody, body } }));
    if (dataset.toast) showToast(dataset.toast);
    const redirectUrl = dataset.then?.replace(/{(\w+)}/g, (_, name) => encodeURIComponent(responseBody[name]));
    if (redirectUrl && new URL(redirectUrl, location).href !== location.href) location.assign(redirectUrl);
    else await refreshPage();
  } catch (error) {
    if (errorElement) errorElement.textContent = error.message;
    else showToast(error.message, "fail");
  } finally {
    element.ariaBusy = null;
  }
}

async function openDialog(url) {
  try {
    dialog.innerHTML = await callApi("GET", url);
    if (dialog.open) dialog.querySelector("[autofocus]")?.focus();
    else dialog.showModal();
  } catch (error) {
    showToast(error.message, "fail");
  }
}

addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  const { dataset } = button;
  if (dataset.api) submitAction(button, dataset.body && JSON.parse(dataset.body));
  else if (dataset.dialog) openDialog(dataset.dialog);
  else if ("close" in dataset) dialog.close();
});

addEventListener("submit", (event) => {
  if (!event.target.dataset.api) return;
  event.preventDefault();
  submitAction(event.target, getFormValues(event.target));
});

/** A date input fires `change` for each digit of the year. A date picked from the calendar has no key down. */
let isKeyDown = false;
for (const name of ["keydown", "keyup", "pointerdown"]) addEventListener(name, () => (isKeyDown = name === "keydown"));
const isTypingDate = ({ type }) => type === "date" && isKeyDown;

addEventListener("change", ({ target }) => {
  const { dataset, form } = target;
  if (dataset.dialog) {
    const url = new URL(dataset.dialog, location);
    url.searchParams.set(target.name, target.value);
    openDialog(url);
  }
  if (form?.matches("[data-filters]") && !isTypingDate(target)) form.requestSubmit();
  for (const selectAll of form?.querySelectorAll("[data-all]") ?? []) {
    const boxes = [...form.elements].filter((field) => field.name === selectAll.dataset.all);
    if (selectAll === target) for (const box of boxes) box.checked = selectAll.checked;
    selectAll.checked = boxes.every((box) => box.checked);
    selectAll.indeterminate = !selectAll.checked && boxes.some((box) => box.checked);
  }
});
