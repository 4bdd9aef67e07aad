// <rig-chart data-chart="JSON">: lines or bars. The JSON has:
//   series   {name: values}, where null leaves a gap
//   labels   a text for each point; or `x`, a number for each, with `xLabel`
//   unit     put after each value; `max` fixes the top; `bars: true` draws bars
//   limit    a dashed level, such as a target or a ceiling, which `limitLabel` names
//   links    where a click on each point goes
//   bands    x ranges to shade, each {from, to, label, colour}
//   colours  {name: a colour of the theme} for a series
//   height   in pixels
"use strict";

class ChartElement extends HTMLElement {
  static COLOURS = ["--accent", "--caller", "--warn", "--error", "--pass", "--fail"];
  static HEIGHT = 165;

  #resizeObserver = new ResizeObserver(() => this.plot?.setSize(this.#size));
  #redraw = () => this.#draw();

  connectedCallback() {
    this.data = JSON.parse(this.dataset.chart);
    this.#draw();
    this.#resizeObserver.observe(this);
    addEventListener("rig-theme", this.#redraw);
    document.fonts.ready.then(() => this.isConnected && this.plot.redraw(false, true));
  }

  disconnectedCallback() {
    this.plot.destroy();
    this.#resizeObserver.disconnect();
    removeEventListener("rig-theme", this.#redraw);
  }

  get #size() {
    return { width: this.clientWidth, height: this.data.height ?? ChartElement.HEIGHT };
  }

  #drawBand(plot, { from, to, label, colour }) {
    const { ctx, bbox } = plot;
    const [left, right] = [from, to].map((x) => Math.min(Math.max(plot.valToPos(x, "x", true), bbox.left), bbox.left + bbox.width));
    const gap = 4 * devicePixelRatio;
    ctx.save();
    Object.assign(ctx, { fillStyle: Theme.resolveColour(colour), font: `600 ${11 * devicePixelRatio}px Inter, sans-serif`, textAlign: "left", textBaseline: "top" });
    if (ctx.measureText(label).width + gap < right - left) ctx.fillText(label, left + gap, bbox.top + gap);
    ctx.globalAlpha = 0.13;
    ctx.fillRect(left, bbox.top, Math.max(right - left, gap), bbox.height);
    ctx.restore();
  }

  #draw() {
    const { series, labels, x, xLabel, unit = "", max, bars, limit, limitLabel = "Limit", links } = this.data;
    const xs = x ?? [...labels.keys()];
    // With no cursor, the legend shows the last point that has a value.
    const defaultIndex = Math.max(0, xs.findLastIndex((_, pointIndex) => Object.values(series).some((values) => values[pointIndex] != null)));
    const formatValue = (value) => (value == null ? "–" : value.toLocaleString("en") + unit);
    const formatX = (value) => (labels ? (labels[value] ?? "") : value.toLocaleString("en"));
    const axis = { stroke: Theme.resolveColour("--dim"), font: "11px Inter, sans-serif", ticks: { show: false } };
    const lines = Object.entries(series).map(([label, values], index) => {
      const colour = Theme.resolveColour(this.data.colours?.[label] ?? ChartElement.COLOURS[index % ChartElement.COLOURS.length]);
      const barOptions = bars ? { paths: uPlot.paths.bars({ size: [0.6, 40] }), fill: colour } : {};
      const points = { show: !bars && xs.length <= 60, size: 5, fill: colour };
      const value = (_plot, _value, _series, pointIndex) => formatValue(values[pointIndex ?? defaultIndex]);
      return { label, stroke: colour, width: 2, points, value, ...barOptions };
    });
    const limitSeries = { label: limitLabel, stroke: Theme.resolveColour("--dim"), dash: [5, 5], points: { show: false }, value: () => formatValue(limit) };
    const options = {
      ...this.#size,
      padding: [8, 34, 0, 0],
      hooks: { drawAxes: [(plot) => this.data.bands?.forEach((band) => this.#drawBand(plot, band))] },
      cursor: { y: false, drag: { x: false } },
      legend: { markers: { width: 0, fill: (plot, index) => plot.series[index].stroke() } },
      scales: {
        x: { time: false, range: (_plot, low, high) => (bars || low === high ? [low - 0.5, high + 0.5] : [low, high]) },
        y: { range: (_plot, _low, high) => [0, max ?? (1.1 * high || 1)] },
      },
      axes: [
        { ...axis, size: 26, space: labels ? 110 : 60, grid: { show: false }, values: (_plot, ticks) => ticks.map(formatX), ...(labels || xs.every(Number.isInteger) ? { incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 20000, 50000] } : {}) },
        { ...axis, size: 66, grid: { stroke: Theme.resolveColour("--border"), width: 1 }, values: (_plot, ticks) => ticks.map(formatValue) },
      ],
      series: [{ label: xLabel ?? " ", value: (_plot, _value, _series, pointIndex) => formatX(xs[pointIndex ?? defaultIndex]) }, ...lines, ...(limit == null ? [] : [limitSeries])],
    };
    this.plot?.destroy();
    this.plot = new uPlot(options, [xs, ...Object.values(series), ...(limit == null ? [] : [xs.map(() => limit)])], this);
    this.classList.toggle("linked", Boolean(links));
    this.plot.over.addEventListener("click", () => links?.[this.plot.cursor.idx] && location.assign(links[this.plot.cursor.idx]));
  }
}

customElements.define("rig-chart", ChartElement);
