// The prompt editor: linting as the user types, and saving.
"use strict";

{
  const getElement = (id) => document.getElementById(id);
  const { path, suite, file: fileJson } = getElement("desk").dataset;
  const editor = getElement("prompt");
  const marks = new PromptMarks(editor, getElement("marked"), getElement("marks"));
  const url = `/api/prompt?path=${encodeURIComponent(path)}`;
  let file = JSON.parse(fileJson);
  let lastResult = null;
  let timer;

  const isEdited = () => editor.value !== (file?.text ?? "");

  function showScores(axes) {
    for (const card of document.querySelectorAll(".stat[data-axis]")) {
      card.querySelector("strong").textContent = axes?.[card.dataset.axis].toFixed(2) ?? "–";
      card.querySelector("meter").value = axes?.[card.dataset.axis] ?? 0;
    }
  }

  /** Discards the response if the text has changed, or if a result of a deeper level is already shown. */
  async function runLint(level) {
    const text = editor.value;
    const result = await callApi("POST", "/api/lint", { text, level, suite: suite || null });
    const depth = result.levels.includes("judge") ? 4 : result.levels.length;
    if (text !== editor.value || (lastResult?.text === text && lastResult.depth > depth)) return;
    lastResult = { text, depth };
    marks.show(result);
    showScores(result.axes);
    getElement("levels").textContent = result.levels.join(", ");
  }

  // At most one model-level request is in flight, however fast the user types.
  let isBusy = false;
  let areModelsReady = false;
  async function lintLatest() {
    if (isBusy) return;
    isBusy = true;
    const text = editor.value;
    // With the other sentences cached, the models respond quickly, and a rules-only result would only flicker.
    const rulesTimer = setTimeout(() => runLint("rules").catch(() => {}), areModelsReady ? 700 : 0);
    try {
      await runLint("embeddings");
      areModelsReady = true;
    } catch (error) {
      if (text === editor.value) await handleLintError(error);
    }
    clearTimeout(rulesTimer);
    isBusy = false;
    if (text !== editor.value) lintLatest();
  }

  /** If a model is unavailable (503), falls back to the rules level. */
  async function handleLintError(error) {
    if (error.status === 503) {
      showToast(error.message, "fail");
      return runLint("rules").catch(() => {});
    }
    lastResult = null;
    marks.showMessage(error.message[0].toUpperCase() + error.message.slice(1));
    showScores(null);
    getElement("levels").textContent = "";
  }

  function handleEdit() {
    marks.shiftHighlights();
    if (file) getElement("save").disabled = !isEdited();
    getElement("levels").textContent = "reading…";
    lastResult = null;
    clearTimeout(timer);
    timer = setTimeout(() => (isBusy ? runLint("rules").catch(() => {}) : lintLatest()), 250);
  }

  function loadFile(loaded) {
    editor.value = loaded?.text ?? "";
    file = loaded && { ...loaded, text: editor.value };
    getElement("changed").hidden = true;
    handleEdit();
  }

  async function saveFile() {
    if (!file || !isEdited()) return;
    try {
      file = await callApi("PUT", url, { text: editor.value, version: file.version });
      getElement("save").disabled = !isEdited();
      showToast(`Saved ${path}.`);
    } catch (error) {
      if (error.status === 409) getElement("changed").hidden = false;
      else showToast(error.message, "fail");
    }
  }

  const onClick = (id, handler) =>
    getElement(id)?.addEventListener("click", () => handler().catch((error) => showToast(error.message, "fail")));
  onClick("save", saveFile);
  onClick("copy", () => navigator.clipboard.writeText(editor.value).then(() => showToast("Copied.")));
  onClick("reload", async () => confirm("Drop your changes, and load the file?") && loadFile(await callApi("GET", url)));
  onClick("ask-judge", async () => {
    getElement("ask-judge").disabled = true;
    await runLint("judge").finally(() => (getElement("ask-judge").disabled = false));
  });

  editor.addEventListener("input", handleEdit);
  getElement("choice").addEventListener("change", ({ currentTarget: form }) => {
    const query = new URLSearchParams(new FormData(form));
    form.reset(); // the user may cancel the navigation
    location.search = query;
  });
  addEventListener("beforeunload", (event) => isEdited() && event.preventDefault());
  addEventListener("keydown", (event) => {
    if ((event.ctrlKey || event.metaKey) && event.key === "s") event.preventDefault(), saveFile();
  });
  loadFile(file);
}
