// The editor of a scenario, a matcher or a context: its form, its YAML, and saving either.
"use strict";

const Form = {
  element: document.querySelector("#form"),
  value: initialState.value,

  get controls() {
    return [...Form.element.querySelectorAll("input, select, textarea, button")];
  },

  render() {
    const root = new Binding(() => Form.value, (value) => (Form.value = value ?? []), () => []);
    Form.element.replaceChildren(FORM_RENDERERS[initialState.kind](root));
  },

  /** Applies `change` and rerenders. Focus stays at its index, or moves to the first new field or to `focusLabel`. */
  change(change, { focusNew, focusLabel } = {}) {
    const getLabels = () => Form.controls.map((control) => control.ariaLabel ?? control.labels[0]?.firstChild.textContent);
    const [oldLabels, focusedIndex] = [getLabels(), Form.controls.indexOf(document.activeElement)];
    change();
    SaveController.isDirty = true;
    Form.render();
    const newLabels = getLabels();
    const from = focusLabel ? newLabels.indexOf(focusLabel) : focusNew ? newLabels.findIndex((label, index) => label !== oldLabels[index]) : focusedIndex;
    const next = Form.controls.slice(Math.max(0, from)).filter((control) => !control.disabled);
    ((focusNew && next.find((control) => control.matches("textarea, input:not([inputmode=decimal])"))) || next[0])?.focus();
  },
};

const Editor = {
  view: "form",
  /** Until the YAML is edited, only the value is saved, which preserves the file's layout and anchors. */
  isYamlEdited: false,

  /** The content of the current view. In the form view, `yaml` supplies the comments. */
  getContent: (yaml) => (Editor.view === "yaml" ? { yaml: YamlEditor.textarea.value } : { value: Form.value, yaml: yaml || undefined }),

  async show(view) {
    if (view === Editor.view || !editor.reportValidity()) return;
    SaveController.clear();
    const { value, yaml } = await callApi("POST", `/api/suite/convert/${initialState.kind}`, Editor.getContent(YamlEditor.textarea.value));
    [Editor.view, Form.value] = [view, value];
    [Form.element.hidden, document.querySelector("#text").hidden] = [view !== "form", view === "form"];
    for (const button of document.querySelectorAll("[data-view]")) button.ariaPressed = String(button.dataset.view === view);
    if (view === "form") Form.render();
    else YamlEditor.show(yaml);
  },

  getUrl: () => withQuery(`/api/suite/parts/${initialState.kind}`, { suite: initialState.suite, name: initialState.name }),
};

YamlEditor.show(initialState.yaml);
YamlEditor.textarea.addEventListener("input", () => (Editor.isYamlEdited = true));
Form.render();
if (initialState.name === null) editor.querySelector("input").focus();

for (const button of document.querySelectorAll("[data-view]")) {
  button.addEventListener("click", () => Editor.show(button.dataset.view).catch(SaveController.showErrors));
}

SaveController.attach({
  async save() {
    const content = Editor.isYamlEdited ? Editor.getContent(YamlEditor.textarea.value) : { value: Form.value };
    const change = { version: SaveController.version, name: editor.elements["#name"]?.value ?? initialState.previousName, ...content };
    const { name } = await callApi(initialState.name === null ? "POST" : "PUT", Editor.getUrl(), change);
    return [`Saved ${name}.`, withQuery("/suite", { suite: initialState.suite, kind: initialState.kind, at: name })];
  },

  async fetchCurrent() {
    const { version } = (await callApi("GET", withQuery("/api/suite", { suite: initialState.suite, limit: 1 }))).suite;
    if (initialState.name === null) return { version, yaml: initialState.yaml };
    return callApi("GET", Editor.getUrl()).catch((error) => (error.status === 404 ? { version, yaml: null } : Promise.reject(error)));
  },
});
