// Saving from an editor. Edits stay on the page until they are written to disk.
"use strict";

const editor = document.querySelector("#editor");
const initialState = JSON.parse(editor.dataset.start);

const YamlEditor = {
  textarea: document.querySelector("#yaml"),

  show(text) {
    YamlEditor.textarea.value = text;
    YamlEditor.updateLineNumbers();
  },

  updateLineNumbers() {
    const lineCount = YamlEditor.textarea.value.split("\n").length;
    YamlEditor.textarea.rows = Math.max(lineCount + 1, 16);
    YamlEditor.textarea.previousElementSibling.textContent = Array.from({ length: lineCount }, (_, index) => index + 1).join("\n");
  },
};
YamlEditor.textarea.addEventListener("input", YamlEditor.updateLineNumbers);

const SaveController = {
  version: initialState.version,
  isDirty: false,
  errorPanel: document.querySelector("#refusal"),
  conflictPanel: document.querySelector("#conflict"),

  /** `save` writes, and returns [toast text, URL]. `fetchCurrent` returns the version and YAML now on disk. */
  attach({ save, fetchCurrent }) {
    editor.addEventListener("submit", async (event) => {
      event.preventDefault();
      if (editor.ariaBusy === "true" || !editor.reportValidity()) return;
      SaveController.clear();
      editor.ariaBusy = "true";
      try {
        const [text, url] = await save();
        SaveController.isDirty = false;
        navigateWithToast(text, url);
      } catch (error) {
        if (error.status === 409) await fetchCurrent().then(SaveController.showConflict, SaveController.showErrors);
        else SaveController.showErrors(error);
        editor.ariaBusy = null;
      }
    });
  },

  clear() {
    FieldErrors.clear(editor);
    SaveController.errorPanel.hidden = SaveController.conflictPanel.hidden = true;
  },

  showErrors(error) {
    const [first, formErrors] = FieldErrors.show(editor, error);
    const message = formErrors.length ? formErrors : ["See what is marked below."];
    SaveController.errorPanel.querySelector("p").textContent = ["Not saved.", ...message].join(formErrors.length ? "\n" : " ");
    SaveController.errorPanel.hidden = false;
    (first && !formErrors.length ? first : SaveController.errorPanel).focus();
  },

  /** Only the overwrite button adopts the new version, so that a repeated save cannot overwrite by accident. */
  showConflict({ version, yaml }) {
    const [message, diskText, overwriteButton] = ["p", "pre", "[data-insist]"].map((selector) => SaveController.conflictPanel.querySelector(selector));
    const isSame = yaml === initialState.yaml;
    const detail = isSame ? "That change is elsewhere in the suite, and will be kept." : yaml === null ? "This is no longer in it." : "This is what is there now:";
    message.textContent = `Not saved: the file changed on disk while you were editing. What you typed is still here. ${detail}`;
    [diskText.textContent, diskText.hidden] = [yaml, isSame || yaml === null];
    overwriteButton.textContent = isSame ? "Save my edit too" : yaml === null ? "Add mine again" : "Replace that with mine";
    overwriteButton.onclick = () => {
      [SaveController.version, initialState.yaml] = [version, yaml ?? ""];
      if (yaml === null) [initialState.previousName, initialState.name] = [initialState.name, null];
      editor.requestSubmit();
    };
    SaveController.conflictPanel.hidden = false;
    SaveController.conflictPanel.focus();
  },
};

SaveController.conflictPanel.querySelector("[data-discard]").addEventListener("click", () => {
  SaveController.isDirty = false;
  location.reload();
});
editor.addEventListener("input", () => (SaveController.isDirty = true));
addEventListener("pageshow", () => (editor.ariaBusy = null));
addEventListener("beforeunload", (event) => SaveController.isDirty && event.preventDefault());
addEventListener("keydown", (event) => {
  if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  editor.requestSubmit();
});
