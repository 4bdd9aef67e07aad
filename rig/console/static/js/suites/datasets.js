// The import dialog, which previews its changes, and the export dialog.
"use strict";

const MAX_NAMES = 8;
const MAX_FILE_BYTES = 10_000_000;

const renderNotes = (notes) => notes.length > 0 && createElement("div.notice.warn", {}, createElement("p", {}, notes.join("\n")));

async function readDataset(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is over 10 MB. Split it.`);
  const bytes = await file.arrayBuffer();
  try {
    return { name: file.name, text: new TextDecoder("utf-8", { fatal: true }).decode(bytes) };
  } catch {
    throw new Error(`${file.name} is not UTF-8 text. Save it as UTF-8.`);
  }
}

async function importFiles(form, dry_run) {
  const files = await Promise.all([...form.elements.files.files].map(readDataset));
  if (!files.length) throw new Error("Choose a file first.");
  try {
    return await Suite.post("import", { version: Suite.metadata.version, files, dry_run });
  } catch (error) {
    if (error.status !== 409) throw error;
    await refreshPage();
    showChanges(form, await Suite.post("import", { version: Suite.metadata.version, files, dry_run: true }));
    throw new Error("The suite changed on disk, so nothing was imported. Above is what importing would do now.");
  }
}

function showChanges(form, changes) {
  const titles = { added: "New", updated: "Updated", unchanged: "Unchanged", drafts: "Drafts", completed: "Completed", matchers: "Matchers", contexts: "Contexts" };
  const formatNames = (names) => names.slice(0, MAX_NAMES).join(", ") + (names.length > MAX_NAMES ? ` and ${names.length - MAX_NAMES} more` : "");
  const facts = Object.entries(titles).map(([key, title]) => changes[key].length > 0 && [createElement("dt", {}, `${title} (${changes[key].length})`), createElement("dd", {}, formatNames(changes[key]))]);
  const draftNotes = changes.drafts.length ? ["A draft is skipped until its matchers are imported or written."] : [];
  form.querySelector("[data-outcome]").replaceChildren(createElement("div.stack", {}, createElement("dl.facts", {}, facts), renderNotes([...draftNotes, ...changes.notes])));
}

Dialogs.import = {
  open(form) {
    form.elements.files.addEventListener("change", () => {
      form.querySelector("[data-outcome]").replaceChildren();
      submitDialog(form, async () => showChanges(form, await importFiles(form, true)));
    });
  },
  async send(form) {
    const { added, updated, drafts, matchers, contexts } = await importFiles(form, false);
    const otherCounts = Object.entries({ draft: drafts, matcher: matchers, context: contexts }).filter(([, names]) => names.length);
    navigateWithToast(`Imported: ${[`${added.length} new`, `${updated.length} updated`, ...otherCounts.map(([noun, names]) => pluralize(names.length, noun))].join(", ")}.`);
  },
};

Dialogs.export = {
  open(form) {
    form.querySelector("[data-chosen]").textContent = Suite.names.length ? Suite.formatNames(Suite.names) : "all scenarios";
  },
  async send(form) {
    const { shape, format, parent } = getFormValues(form);
    const request = { shape, only: Suite.names, as_json: format === "json", parent: shape === "google" ? parent : undefined };
    const { text, scenarios, notes } = await Suite.post("export", request);
    const download = `${Suite.metadata.suite.replace(/^.*\/|\.\w+$/g, "")}-${shape === "google" ? "google" : "export"}.${format}`;
    createElement("a", { download, href: URL.createObjectURL(new Blob([text])) }).click();
    const summary = createElement("p", {}, `Downloaded ${download}, with ${pluralize(scenarios.length, "scenario")}.`);
    form.querySelector("[data-outcome]").replaceChildren(createElement("div.stack", {}, summary, renderNotes(notes.map((note) => note.replace("with --parent", "above")))));
    form.querySelector("[data-close]").textContent = "Close";
  },
};
