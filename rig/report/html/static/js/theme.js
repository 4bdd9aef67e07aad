// Light or dark theme. Follows the system until the user chooses. Canvases redraw on the `rig-theme` event.
"use strict";

const Theme = {
  system: matchMedia("(prefers-color-scheme: dark)"),

  /** Returns the computed value of a CSS variable such as `--accent`, for use on a canvas. */
  resolveColour(name) {
    const probe = document.body.appendChild(document.createElement("span"));
    probe.style.color = `var(${name})`;
    const colour = getComputedStyle(probe).color;
    probe.remove();
    return colour;
  },

  toggle() {
    const { dataset } = document.documentElement;
    const isDark = dataset.theme ? dataset.theme === "dark" : Theme.system.matches;
    dataset.theme = isDark ? "light" : "dark";
    dispatchEvent(new Event("rig-theme"));
    if (Theme.hasStorage) localStorage.setItem("rig-theme", dataset.theme);
  },

  // A report may be shown in a sandbox, which has no storage.
  hasStorage: origin !== "null",
};

if (Theme.hasStorage && localStorage.getItem("rig-theme")) {
  document.documentElement.dataset.theme = localStorage.getItem("rig-theme");
}
Theme.system.addEventListener("change", () => dispatchEvent(new Event("rig-theme")));
addEventListener("click", (event) => event.target.closest("[data-switch-theme]") && Theme.toggle());
