// A suite's page: selecting scenarios, and running, moving, duplicating and deleting them.
"use strict";

const Suite = {
  get metadata() {
    return document.querySelector("#parts").dataset;
  },

  get checkedBoxes() {
    return [...document.querySelectorAll("[name=names]:checked")];
  },

  get names() {
    return Suite.checkedBoxes.map((box) => box.value);
  },

  /** Captures the displayed version too, which a live update may replace while a dialog is open. */
  getSelection: (names = Suite.names) => ({ names, version: Suite.metadata.version }),

  formatNames: (names) => (names.length === 1 ? names[0] : pluralize(names.length, "scenario")),

  post: (route, body) => callApi("POST", withQuery(`/api/suite/${route}`, { suite: Suite.metadata.suite }), body),

  /** On a version conflict, reloads the list, since the selected scenarios may have changed. */
  async change(route, body, successMessage) {
    if (Suite.isChanging) return;
    Suite.isChanging = true;
    try {
      await Suite.post(route, body);
      navigateWithToast(successMessage);
    } catch (error) {
      Suite.isChanging = false;
      if (error.status !== 409) throw error;
      navigateWithToast("The suite changed on disk, so nothing was done. This is how it stands now.", null, "fail");
    }
  },

  move: (selection, to, keep) => Suite.change("move", { ...selection, to, keep }, `${keep ? "Copied" : "Moved"} ${Suite.formatNames(selection.names)} to ${to}, whose defaults now apply.`),

  duplicate: () => Suite.change("duplicate", Suite.getSelection(), `Duplicated ${Suite.formatNames(Suite.names)}.`),

  async run() {
    const only = Suite.checkedBoxes.filter((box) => !("draft" in box.dataset)).map((box) => box.value);
    if (!only.length) throw new Error("A draft cannot run. Give it what it lacks first.");
    await callApi("POST", "/api/runs", { suite: Suite.metadata.suite, only });
    document.activeElement.blur();
    await refreshPage();
    scrollTo(0, 0);
  },

  showSelection() {
    const bar = document.querySelector("#selected");
    if (!bar) return;
    bar.hidden = !Suite.checkedBoxes.length;
    bar.firstElementChild.textContent = `${Suite.checkedBoxes.length} selected`;
  },
};

Dialogs.move = {
  open(form) {
    form.selection = Suite.getSelection();
    if (form.querySelector("[data-impossible]")) form.querySelector(".primary").disabled = true;
    else form.querySelector("[data-chosen]").textContent = Suite.formatNames(Suite.names);
  },
  send: ({ selection, elements }) => Suite.move(selection, elements.to.value, elements.keep.checked),
};

Dialogs.delete = {
  open(form, button) {
    form.selection = Suite.getSelection(button?.dataset.name && [button.dataset.name]);
    form.querySelector("[data-chosen]").textContent = Suite.formatNames(form.selection.names);
  },
  send: ({ selection }) => Suite.change("delete", { kind: Suite.metadata.kind, ...selection }, `Deleted ${Suite.formatNames(selection.names)}.`),
};

const showError = (error) => showToast(error.message, "fail");

addEventListener("change", Suite.showSelection);
addEventListener("pageshow", Suite.showSelection);
document.querySelector(".marked")?.scrollIntoView({ block: "nearest" });

let lastChecked = null;
addEventListener("click", ({ target, shiftKey }) => {
  const action = target.closest("[data-do]")?.dataset.do;
  if (action) Suite[action]().catch(showError);
  if (target.name !== "names") return;
  const boxes = [...document.getElementsByName("names")];
  const [from, to] = [boxes.indexOf(lastChecked), boxes.indexOf(target)].sort((a, b) => a - b);
  if (shiftKey && from >= 0) for (const box of boxes.slice(from, to + 1)) box.checked = target.checked;
  lastChecked = target;
});

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (dialog.open || event.ctrlKey || event.metaKey || event.altKey || target.matches("select, input:not([type=checkbox])")) return;
  const row = target.closest("tbody tr");
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[key];
  const name = Suite.checkedBoxes.length && { m: "move", Delete: "delete" }[key];
  if (!next && !name) return;
  event.preventDefault();
  if (next) next.querySelector(target.localName)?.focus();
  else showDialog(name);
});

// Dragging a checked row drags all checked rows.
let dragged = [];
const getDropTarget = (event) => dragged.length && event.target.closest?.("[data-target]");

addEventListener("dragstart", (event) => {
  const box = event.target.querySelector?.("[name=names]");
  if (!box) return;
  dragged = box.checked ? Suite.names : [box.value];
  const label = document.body.appendChild(createElement("div.dragged", {}, Suite.formatNames(dragged)));
  event.dataTransfer.setData("text/plain", dragged.join("\n"));
  event.dataTransfer.setDragImage(label, -8, 0);
  event.dataTransfer.effectAllowed = "move";
  document.body.classList.add("dragging");
});

addEventListener("dragover", (event) => {
  const target = getDropTarget(event);
  for (const element of document.querySelectorAll("[data-target]")) element.classList.toggle("over", element === target);
  if (target) event.preventDefault();
});

addEventListener("drop", (event) => {
  if (!getDropTarget(event)) return;
  event.preventDefault();
  Suite.move(Suite.getSelection(dragged), getDropTarget(event).dataset.target, false).catch(showError);
});

addEventListener("dragend", () => {
  dragged = [];
  document.body.classList.remove("dragging");
  document.querySelector(".over")?.classList.remove("over");
  document.querySelector(".dragged")?.remove();
});
