// Editing a suite's file as text.
"use strict";

const fileUrl = withQuery("/api/suite/file", { suite: initialState.suite, file: initialState.file });

YamlEditor.show(initialState.yaml);
SaveController.attach({
  async save() {
    await callApi("PUT", fileUrl, { version: SaveController.version, yaml: YamlEditor.textarea.value });
    return [`Saved ${initialState.file ?? initialState.suite}.`, withQuery("/suite", { suite: initialState.suite })];
  },
  fetchCurrent: () => callApi("GET", fileUrl),
});
