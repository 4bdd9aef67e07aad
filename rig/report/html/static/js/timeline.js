// Two waveforms with markers, a ruler and a playhead. Handles drawing, zoom and scroll, but not playback.
"use strict";

class Timeline {
  static NONCE = document.currentScript.nonce;
  static INITIAL_PX_PER_S = { short: 18, long: 36 };
  static MAX_PX_PER_S = 600;
  static MIN_TICK_PX = 70;
  static TICKS_S = [0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600];
  static LABEL_PX = 110;

  static formatTimecode(ms, digits = 1) {
    const tenths = Math.floor(ms / 100);
    return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(digits).padStart(digits ? 4 : 2, "0")}`;
  }

  constructor(container, data, peaks) {
    this.durationMs = data.durationMs;
    this.container = container;
    this.wavesurfer = WaveSurfer.create({
      container,
      peaks,
      duration: data.durationMs / 1000,
      height: parseFloat(getComputedStyle(container).getPropertyValue("--track")),
      splitChannels: this.#getChannelColours(),
      minPxPerSec: Timeline.INITIAL_PX_PER_S[data.durationMs < 60_000 ? "short" : "long"],
      barHeight: 0.56,
      barWidth: 2,
      barGap: 1,
      barRadius: 1,
      cursorWidth: 0,
      interact: false,
      cspNonce: Timeline.NONCE,
    });
    this.layer = this.#createElement("marks");
    this.ruler = this.#createElement("ruler");
    this.playhead = this.#createElement("playhead");
    this.visibleMarkers = this.#createElement("nearby");
    this.marks = data.marks.map((mark) => this.#createMarker(mark));
    this.layer.append(this.visibleMarkers, this.ruler, this.playhead);
    // A <slot> lets the markers scroll inside wavesurfer's shadow DOM while the page's styles still apply.
    const wrapper = this.wavesurfer.getWrapper();
    wrapper.append(document.createElement("slot"));
    wrapper.getRootNode().host.append(this.layer);
    this.ready = new Promise((resolve) => this.wavesurfer.once("ready", resolve));
    this.wavesurfer.on("scroll", () => this.#drawView());
    this.wavesurfer.on("redrawcomplete", () => this.#fitLabels());
  }

  get pxPerMs() {
    return this.layer.offsetWidth / this.durationMs;
  }

  toMs(clientX) {
    return (clientX - this.layer.getBoundingClientRect().left) / this.pxPerMs;
  }

  draw(peaks) {
    this.wavesurfer.setOptions({ peaks, duration: this.durationMs / 1000 });
  }

  /** Returns the marker element of the turn with this index. */
  getTurnMarker(turn) {
    return this.marks.find((candidate) => candidate.turn === turn && candidate.mark.classList.contains("turn"))?.mark;
  }

  recolour() {
    this.wavesurfer.setOptions({ splitChannels: this.#getChannelColours() });
  }

  /** Moves the playhead, and scrolls if that takes it out of view. */
  show(ms) {
    this.playhead.style.left = this.#toPercent(ms);
    const px = ms * this.pxPerMs;
    const width = this.wavesurfer.getWidth();
    if (Math.abs(px - this.wavesurfer.getScroll() - width / 2) > 0.46 * width) this.#scrollTo(px - width / 4);
  }

  /** Zooms by `factor`, keeping `anchorMs` at the same screen position. A factor of 0 fits the whole call. */
  zoom(factor, anchorMs) {
    const offset = anchorMs * this.pxPerMs - this.wavesurfer.getScroll();
    this.wavesurfer.zoom(Math.min(this.pxPerMs * 1000 * factor, Timeline.MAX_PX_PER_S));
    this.#scrollTo(anchorMs * this.pxPerMs - offset);
    this.#fitLabels();
  }

  #scrollTo(px) {
    this.wavesurfer.setScroll(px);
    this.#drawView();
  }

  #getChannelColours() {
    return ["--caller", "--agent"].map((name) => ({ waveColor: Theme.resolveColour(name) }));
  }

  #toPercent(ms) {
    return `${(100 * ms) / this.durationMs}%`;
  }

  #createElement(className, ms) {
    const element = Object.assign(document.createElement("div"), { className });
    if (ms !== undefined) element.style.left = this.#toPercent(ms);
    return element;
  }

  #createMarker([style, startMs, endMs, label, ms, turn]) {
    const mark = this.#createElement(`mark ${style}`, startMs);
    mark.style.width = this.#toPercent(endMs - startMs);
    const text = Object.assign(document.createElement("span"), { textContent: label, title: label });
    Object.assign(text.dataset, { cue: "", ms }, turn === null ? {} : { turn });
    mark.append(text);
    return { mark, startMs, endMs, turn };
  }

  /** A label extends to the next marker in its lane, and flips to the left if it has too little room. */
  #fitLabels() {
    const { pxPerMs } = this;
    for (const name of ["pin", "tool"]) {
      const lane = this.marks.filter(({ mark }) => mark.classList.contains(name));
      lane.sort((a, b) => a.startMs - b.startMs);
      lane.forEach(({ mark, startMs }, index) => {
        const pxAfter = ((lane[index + 1]?.startMs ?? this.durationMs) - startMs) * pxPerMs;
        const pxBefore = (startMs - (lane[index - 1]?.startMs ?? 0)) * pxPerMs;
        mark.style.setProperty("--room", `${Math.max(pxAfter - 2, 0)}px`);
        mark.classList.toggle("flipped", pxAfter < Timeline.LABEL_PX && pxBefore > 2 * Timeline.LABEL_PX);
      });
    }
    this.#drawView();
  }

  /** A one-hour call has thousands of markers, so only those near the viewport are in the DOM. */
  #drawView() {
    const { pxPerMs } = this;
    if (!pxPerMs) return;
    const fromMs = this.wavesurfer.getScroll() / pxPerMs;
    const widthMs = this.wavesurfer.getWidth() / pxPerMs;
    const pageIndex = Math.floor(fromMs / widthMs);
    if (this.renderedViewKey !== `${pageIndex} ${widthMs}`) {
      this.renderedViewKey = `${pageIndex} ${widthMs}`;
      const nearbyMarkers = this.marks.filter((candidate) => candidate.endMs > (pageIndex - 1) * widthMs && candidate.startMs < (pageIndex + 2) * widthMs);
      this.visibleMarkers.replaceChildren(...nearbyMarkers.map(({ mark }) => mark));
    }
    this.#drawRuler(fromMs, Math.min(fromMs + widthMs, this.durationMs), pxPerMs);
  }

  #drawRuler(fromMs, untilMs, pxPerMs) {
    const stepS = Timeline.TICKS_S.find((candidate) => candidate * 1000 * pxPerMs >= Timeline.MIN_TICK_PX);
    const stepMs = 1000 * (stepS ?? Timeline.TICKS_S.at(-1));
    const ticks = [];
    for (let ms = fromMs - (fromMs % stepMs); ms < untilMs; ms += stepMs) {
      const textContent = Timeline.formatTimecode(Math.round(ms), stepMs < 1000 ? 1 : 0);
      ticks.push(Object.assign(this.#createElement("tick", ms), { textContent }));
    }
    this.ruler.replaceChildren(...ticks);
  }
}
