// The list of suites.
"use strict";

Dialogs["new-suite"] = {
  async send(form) {
    const { file } = await callApi("POST", "/api/suites", getFormValues(form));
    navigateWithToast(`Wrote ${file}.`, withQuery("/suite", { suite: file }));
  },
};
