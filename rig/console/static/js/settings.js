// After a save, updates the form's `version` to the one that was written.
"use strict";

addEventListener("rig-done", ({ target, detail }) => {
  if (target.matches("form.settings")) target.elements.version.value = detail.responseBody[target.id].version;
});
