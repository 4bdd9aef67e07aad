"""Audio whose pitch encodes the playback position, for verifying a browser's seek position."""

import numpy as np

_BASE_HZ, _STEP_HZ, _PITCH_COUNT = 300, 50, 60

_MEASURE_PITCH_JS = """async (ms) => {
    const call = document.querySelector("rig-call"), audio = call.querySelector("audio");
    if (!window.analyser) {
        const context = new AudioContext({sampleRate: 8000});
        const options = {fftSize: 1024, smoothingTimeConstant: 0, channelCount: 1};
        window.analyser = new AnalyserNode(context, options);
        context.createMediaElementSource(audio).connect(analyser).connect(context.destination);
    }
    const sleep = () => new Promise((resolve) => setTimeout(resolve, 10));
    const levels = new Float32Array(512);
    const getPeakDb = () => (analyser.getFloatFrequencyData(levels), Math.max(...levels));
    while (true) {  // retry if a stall makes the measurement miss that second
        audio.pause();
        while (getPeakDb() > -90) await sleep();
        call.seek({ms}, true);
        while (audio.seeking || audio.currentTime < ms / 1000 + 0.3) {
            if (audio.error) throw new Error(audio.error.message);
            await sleep();
        }
        const peakDb = getPeakDb();
        if (audio.currentTime < ms / 1000 + 0.9 && peakDb > -60) {
            return levels.indexOf(peakDb) * 8000 / 1024;
        }
    }
}"""


def generate_position_tones(seconds, rate):
    """The pitch rises each second and resets each minute."""
    time = np.arange(rate) / rate
    tones = [
        (0.3 * np.sin(2 * np.pi * (_BASE_HZ + _STEP_HZ * n) * time)).astype("f4") for n in range(_PITCH_COUNT)
    ]
    return np.concatenate([tones[second % _PITCH_COUNT] for second in range(seconds)])


def measure_playback_second(page, second):
    """Seek to `second`, and return the second that the output tone encodes, within 30 s of it."""
    pitch = round((page.evaluate(_MEASURE_PITCH_JS, second * 1000) - _BASE_HZ) / _STEP_HZ)
    return second + (pitch - second + _PITCH_COUNT // 2) % _PITCH_COUNT - _PITCH_COUNT // 2
