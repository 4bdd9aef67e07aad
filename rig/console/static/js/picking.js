// Selection of runs or calls to compare. It persists across pages, and is ordered oldest first.
//   <input type="checkbox" data-pick="run|call" value="ID" data-at="ISO TIME">
"use strict";

const ComparisonSelection = {
  bar: document.querySelector("#picked"),
  selection: JSON.parse(sessionStorage.getItem("rig-picked")) ?? { kind: "run", times: {} },

  setSelection(kind, times) {
    ComparisonSelection.selection = { kind, times };
    sessionStorage.setItem("rig-picked", JSON.stringify(ComparisonSelection.selection));
    ComparisonSelection.render();
  },

  render() {
    const { bar, selection: { kind, times } } = ComparisonSelection;
    const ids = Object.keys(times).sort((a, b) => Date.parse(times[a]) - Date.parse(times[b]));
    for (const box of document.querySelectorAll("[data-pick]")) box.checked = box.dataset.pick === kind && ids.includes(box.value);
    const hint = ids.length === 1 ? ". Tick another." : kind === "call" && ids.length > 2 ? ". Keep two." : "";
    const query = new URLSearchParams(kind === "run" ? ids.map((id) => ["run", id]) : { a: ids[0], b: ids[1] });
    bar.hidden = !ids.length;
    bar.querySelector("span").textContent = `${ids.length} ${kind}${ids.length === 1 ? "" : "s"} chosen${hint}`;
    Object.assign(bar.querySelector("a"), { hidden: Boolean(hint), href: `/compare${kind === "run" ? "" : "/calls"}?${query}` });
  },
};

addEventListener("change", ({ target: { dataset, value, checked } }) => {
  if (!dataset.pick) return;
  const { [value]: _, ...otherTimes } = ComparisonSelection.selection.kind === dataset.pick ? ComparisonSelection.selection.times : {};
  ComparisonSelection.setSelection(dataset.pick, checked ? { ...otherTimes, [value]: dataset.at } : otherTimes);
});
addEventListener("keydown", ({ key, target }) => key === "Enter" && target.dataset.pick && ComparisonSelection.bar.querySelector("a:not([hidden])")?.click());
ComparisonSelection.bar.querySelector("button").addEventListener("click", () => ComparisonSelection.setSelection("run", {}));
ComparisonSelection.bar.querySelector("a").addEventListener("click", () => sessionStorage.removeItem("rig-picked"));
addEventListener("rig-swapped", ComparisonSelection.render);
ComparisonSelection.render();
