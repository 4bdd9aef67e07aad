// A call's audio and waveform peaks, fetched from the console or embedded in a report.
"use strict";

class Recording {
  static BACKGROUND_DELAY_MS = 1000;

  constructor(audio, data) {
    this.audio = audio;
    this.data = data;
    const length = Math.ceil((data.durationMs / 1000) * data.peaksPerS);
    this.peaks = [new Float32Array(length), new Float32Array(length)];
  }

  async attach() {
    const url = this.data.audio;
    this.audio.preload = "metadata";
    this.audio.src = url.startsWith("data:") ? URL.createObjectURL(await this.#decodeToWav(url)) : url;
  }

  /** Chromium fails to seek in parts of a FLAC file, so a report's embedded FLAC is decoded to WAV first. */
  async #decodeToWav(url) {
    const flac = await (await fetch(url)).arrayBuffer();
    const buffer = await new OfflineAudioContext(1, 1, this.data.rate).decodeAudioData(flac);
    const { numberOfChannels: channels, sampleRate: rate } = buffer;
    const samples = new Int16Array(buffer.length * channels);
    for (let channel = 0; channel < channels; channel++) {
      buffer.getChannelData(channel).forEach((sample, frame) => (samples[frame * channels + channel] = sample * 32767));
    }
    const [uint32, uint16] = [Uint32Array, Uint16Array].map((ArrayType) => (...values) => ArrayType.from(values));
    const formatChunk = [uint32(16), uint16(1, channels), uint32(rate, 2 * rate * channels), uint16(2 * channels, 16)];
    const header = ["RIFF", uint32(36 + samples.byteLength), "WAVEfmt ", ...formatChunk, "data", uint32(samples.byteLength)];
    return new Blob([...header, samples], { type: "audio/wav" });
  }

  /** Loads `peaks`, starting with the parts nearest to `ms`, and calls `draw` after each batch. */
  async loadPeaks(ms, draw) {
    const { peaks: urls, partS } = this.data;
    const distance = (part) => Math.abs((part + 0.5) * partS - ms / 1000);
    const parts = [...urls.keys()].sort((a, b) => distance(a) - distance(b));
    for (let batch = 2; parts.length; batch = 4) {
      await Promise.all(parts.splice(0, batch).map((part) => this.#fetchPart(part)));
      draw(this.peaks);
      // Delay the off-screen parts, so that the first paint and the audio load first.
      if (batch === 2) await new Promise((resolve) => setTimeout(resolve, Recording.BACKGROUND_DELAY_MS));
    }
  }

  async #fetchPart(part) {
    const response = await fetch(this.data.peaks[part]);
    if (!response.ok) throw new Error(`status ${response.status}`);
    const bytes = new Uint8Array(await response.arrayBuffer());
    const offset = part * this.data.partS * this.data.peaksPerS;
    bytes.forEach((peak, index) => (this.peaks[index % 2][offset + (index >> 1)] = peak / 255));
  }
}
