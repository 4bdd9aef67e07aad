// After a form with a <template data-added> adds scenarios, lists their ids and the response's notes in the dialog.
"use strict";

addEventListener("rig-done", ({ target, detail: { responseBody, body } }) => {
  const template = target.querySelector("template[data-added]");
  if (!template) return;
  const { added, unchanged, notes } = responseBody;
  const pluralize = (ids) => `${ids.length.toLocaleString("en")} scenario${ids.length === 1 ? "" : "s"}`;
  const messages = [...(unchanged.length ? [`The suite had ${pluralize(unchanged)} already`] : []), ...notes];
  dialog.replaceChildren(template.content.cloneNode(true));
  dialog.querySelector("h2").textContent = `Added ${added.length ? pluralize(added) : "nothing"} to ${body.suite}`;
  dialog.querySelector("code").textContent = added.slice(0, 8).join(", ") + (added.length > 8 ? ", …" : "");
  dialog.querySelector("ul").append(...messages.map((textContent) => Object.assign(document.createElement("li"), { textContent })));
  dialog.showModal();
});
