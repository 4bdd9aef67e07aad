// Live updates of a page. Each element with one of these attributes needs an id.
//   data-live        refreshPage() replaces it with the same element of a freshly fetched page
//   data-live="MS"   also polls at that interval while the tab is visible
//   data-load="URL"  its content is fetched from the URL on load, and after each change
"use strict";

const LiveUpdates = {
  renderedHtml: new Map([...document.querySelectorAll("[data-live]")].map((element) => [element.id, element.outerHTML])),
  timer: null,

  /** Runs `update`, then restores focus to the equivalent element. */
  preserveFocus(update) {
    const { id, href } = document.activeElement ?? {};
    update();
    if (document.activeElement !== document.body) return;
    const replacement = document.getElementById(id) ?? [...document.links].find((link) => link.href === href);
    replacement?.focus({ preventScroll: true });
  },

  async load(element) {
    const html = await callApi("GET", element.dataset.load).catch((error) => {
      element.replaceChildren(Object.assign(document.createElement("p"), { className: "problem padded", textContent: error.message }));
    });
    if (html !== undefined) LiveUpdates.preserveFocus(() => (element.innerHTML = html));
  },

  loadAll: () => Promise.all([...document.querySelectorAll("[data-load]")].map(LiveUpdates.load)),

  async replaceElements() {
    const freshDocument = new DOMParser().parseFromString(await callApi("GET", location.href), "text/html");
    for (const replacement of freshDocument.querySelectorAll("[data-live]")) {
      const element = document.getElementById(replacement.id);
      const isInUse = element?.querySelector(":is(input, select, textarea):focus:not([data-pick])");
      if (!element || isInUse || LiveUpdates.renderedHtml.get(replacement.id) === replacement.outerHTML) continue;
      LiveUpdates.renderedHtml.set(replacement.id, replacement.outerHTML);
      LiveUpdates.preserveFocus(() => element.replaceWith(replacement));
    }
    dispatchEvent(new Event("rig-swapped"));
  },

  get pollIntervalMs() {
    return Math.min(...[...document.querySelectorAll("[data-live]")].map((element) => +element.dataset.live || Infinity));
  },

  schedulePoll() {
    clearTimeout(LiveUpdates.timer);
    if (LiveUpdates.pollIntervalMs < Infinity && !document.hidden) LiveUpdates.timer = setTimeout(LiveUpdates.poll, LiveUpdates.pollIntervalMs);
  },

  /** A change in the poll interval means that a run has started or ended. */
  async poll() {
    const previousIntervalMs = LiveUpdates.pollIntervalMs;
    await LiveUpdates.replaceElements().catch((error) => showToast(error.message, "warn"));
    LiveUpdates.schedulePoll();
    if (LiveUpdates.pollIntervalMs !== previousIntervalMs) await LiveUpdates.loadAll();
  },
};

async function refreshPage() {
  await Promise.all([LiveUpdates.renderedHtml.size && LiveUpdates.replaceElements(), LiveUpdates.loadAll()]);
  LiveUpdates.schedulePoll();
}

document.addEventListener("visibilitychange", () => LiveUpdates.pollIntervalMs < Infinity && !document.hidden && LiveUpdates.poll());
LiveUpdates.schedulePoll();
LiveUpdates.loadAll();
