// <rig-call>: synchronizes the transcript, findings, timeline and audio to one playback position.
// The `ready` attribute is set after the first render. `seek({ms, turn}, play)` sets the position.
"use strict";

class CallElement extends HTMLElement {
  static SEEK_MS = 2000;
  static ZOOM_FACTOR = 1.6;
  static KEYS = {
    " ": "toggle", ArrowLeft: "back", ArrowRight: "forward", Home: "start",
    j: "nextTurn", k: "previousTurn", n: "nextFinding", p: "previousFinding", w: "opening",
    "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "fit",
  };
  /** The element that receives keyboard shortcuts: the first shown, or the last that the user interacted with. */
  static active = null;

  static getPosition({ dataset }) {
    return { ms: dataset.ms && Number(dataset.ms), turn: dataset.turn && Number(dataset.turn) };
  }

  ms = 0;
  actions = {
    toggle: () => (this.audio?.paused ? this.seek({ ms: this.audio.ended ? 0 : this.ms }, true) : this.audio?.pause()),
    back: () => this.seek({ ms: this.ms - CallElement.SEEK_MS }),
    forward: () => this.seek({ ms: this.ms + CallElement.SEEK_MS }),
    start: () => this.seek({ ms: 0 }),
    nextTurn: () => this.#goToTurn((this.turn ?? -1) + 1),
    previousTurn: () => this.#goToTurn((this.turn ?? 0) - 1),
    nextFinding: () => this.#goToFinding(1),
    previousFinding: () => this.#goToFinding(-1),
    opening: () => this.seek({ ms: this.opening.ms ?? 0, turn: this.opening.turn }),
    zoomIn: () => this.timeline?.zoom(CallElement.ZOOM_FACTOR, this.ms),
    zoomOut: () => this.timeline?.zoom(1 / CallElement.ZOOM_FACTOR, this.ms),
    fit: () => this.timeline?.zoom(0, 0),
  };

  /** A report has hundreds of these elements, so each initializes only when its <details> opens. */
  connectedCallback() {
    const details = this.closest("details");
    if (!details || details.open) this.#initialize();
    details?.addEventListener("toggle", () => {
      if (!details.open) return this.audio?.pause();
      CallElement.active = this;
      if (!this.lines) this.#initialize();
    });
  }

  disconnectedCallback() {
    this.timeline?.wavesurfer.destroy();
    removeEventListener("rig-theme", this.#handleThemeChange);
    if (CallElement.active === this) CallElement.active = null;
  }

  seek({ ms, turn }, play = false) {
    if (ms === undefined || !this.timeline) return this.#showTurn(turn);
    this.#showPosition(Math.min(Math.max(ms, 0), this.timeline.durationMs), turn);
    if (!this.audio) return;
    this.audio.currentTime = this.ms / 1000;
    // play() rejects if pause() interrupts it. Other failures arrive as an `error` event.
    if (play) this.audio.play().catch(() => {});
  }

  #handleThemeChange = () => this.timeline?.recolour();
  #handleAudioError = () => this.#showStatus("The recording could not be played.");

  async #initialize() {
    CallElement.active ??= this;
    this.lines = [...this.querySelectorAll(".line:not(.tool)")];
    this.turnStartsMs = this.lines.map((line) => CallElement.getPosition(line).ms);
    this.opening = CallElement.getPosition(this);
    this.addEventListener("click", (event) => this.#handleClick(event));
    for (const name of ["pointerdown", "focusin"]) this.addEventListener(name, () => (CallElement.active = this));
    const data = this.querySelector(".player > script");
    if (data) await this.#initializePlayer(JSON.parse(data.textContent));
    else this.seek(this.opening);
    this.toggleAttribute("ready", true);
  }

  async #initializePlayer(data) {
    const container = this.querySelector(".timeline");
    this.audio = this.querySelector("audio");
    const recording = new Recording(this.audio, data);
    const timeline = (this.timeline = new Timeline(container, data, recording.peaks));
    addEventListener("rig-theme", this.#handleThemeChange);
    container.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      timeline.zoom(CallElement.ZOOM_FACTOR ** (-event.deltaY / 100), timeline.toMs(event.clientX));
    }, { passive: false });
    await Promise.all([timeline.ready, this.audio && recording.attach().catch(this.#handleAudioError)]);
    this.actions.opening();
    if (!this.audio) return;
    this.#attachAudioListeners(this.audio);
    await new Promise((resolve) => {
      const draw = (peaks) => resolve(this.isConnected && timeline.draw(peaks));
      recording.loadPeaks(this.ms, draw).catch(() => resolve(this.#showStatus("The waveform could not be loaded.")));
    });
  }

  #attachAudioListeners(audio) {
    const button = this.querySelector(".play");
    const updatePlayhead = () => {
      if (audio.paused) return;
      this.#showPosition(audio.currentTime * 1000);
      requestAnimationFrame(updatePlayhead);
    };
    audio.addEventListener("play", () => {
      for (const other of document.querySelectorAll("audio")) if (other !== audio) other.pause();
      button.ariaLabel = "Pause";
      updatePlayhead();
    });
    audio.addEventListener("pause", () => (button.ariaLabel = "Play"));
    audio.addEventListener("error", this.#handleAudioError);
    this.querySelector("[data-speed]").addEventListener("change", ({ target }) => (audio.playbackRate = target.value));
  }

  #showStatus(text) {
    this.querySelector(".player [role=status]").textContent = text;
  }

  #handleClick({ target, clientX }) {
    const control = target.closest("[data-do]");
    const cue = target.closest("[data-cue]");
    const isInteractive = target.closest("a, form, input, label, select, summary, button:not(.cue)");
    if (control) this.actions[control.dataset.do]();
    else if (cue && !isInteractive && !this.#isSelecting(cue)) this.seek(CallElement.getPosition(cue), true);
    else if (target.closest(".marks")) this.seek({ ms: this.timeline.toMs(clientX) }, true);
  }

  #isSelecting(element) {
    return !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
  }

  #goToTurn(turn) {
    if (this.lines[turn]) this.seek(CallElement.getPosition(this.lines[turn]));
  }

  #goToFinding(step) {
    const rows = [...this.querySelectorAll(".findings [data-cue]")];
    if (!rows.length) return;
    this.finding = ((this.finding ?? 0) + step + rows.length) % rows.length;
    rows[this.finding].querySelector(".cue").focus({ preventScroll: true });
    this.seek(CallElement.getPosition(rows[this.finding]), true);
  }

  #showPosition(ms, turn = this.turnStartsMs.findLastIndex((start) => start <= ms + 1)) {
    this.ms = ms;
    this.timeline.show(ms);
    const timecode = Timeline.formatTimecode(ms);
    this.querySelector("[data-position]").textContent = timecode;
    Object.assign(this.timeline.container, { ariaValueNow: ms / 1000, ariaValueText: timecode });
    this.#showTurn(turn);
  }

  #showTurn(turn) {
    if (turn === this.turn) return;
    for (const [index, isCurrent] of [[this.turn, false], [turn, true]]) {
      for (const element of [this.lines[index], this.timeline?.getTurnMarker(index)]) element?.classList.toggle("current", isCurrent);
    }
    this.turn = turn;
    const line = this.lines[turn];
    if (!line) return;
    // Scroll only the transcript, never the page.
    const list = line.closest(".lines");
    const top = line.getBoundingClientRect().top - list.getBoundingClientRect().top;
    if (top < 0 || top > list.clientHeight / 2) list.scrollTop += top - list.clientHeight / 5;
  }
}

customElements.define("rig-call", CallElement);

addEventListener("keydown", (event) => {
  const action = CallElement.active?.actions[CallElement.KEYS[event.key]];
  const keyConsumers = `input, select, textarea, dialog, [contenteditable]${event.key === " " ? ", button:not(.cue), summary" : ""}`;
  if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target.closest(keyConsumers)) return;
  event.preventDefault();
  action();
});
