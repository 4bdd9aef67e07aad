"""Measures the accuracy of the noise settings, and the speed of noise generation.

    uv run scripts/bench_noise.py [--real FOLDER]

FOLDER contains background recordings. Each is compared with the built-in background that prefixes its name.
"""

import argparse
import sys
import time
from functools import cache, partial
from pathlib import Path
from typing import get_args

import numpy as np

from rig.audio.clip import Clip, Span, average_blocks, compute_power_per_ms, measure_level
from rig.audio.files import read_mono
from rig.caller.audio_noise import SPEECH_LEVEL, impair_gap, impair_turn, load_builtin_loop
from rig.speech.tts import synthesize
from rig.stats import create_rng
from rig.suite.noise import BACKGROUNDS, Noise, Preset

RATES = (8000, 16_000, 48_000)
TURNS = ("Yes please.", "I would like a double cheeseburger with large fries and a cola.")
OCTAVES_HZ = (63, 125, 250, 500, 1000, 2000, 4000)
ALL_IMPAIRMENTS = {
    "background": "cafe",
    "gain_db": 6,
    "clip_db": -9,
    "reverb_ms": 400,
    "telephone_band": True,
    "packet_loss": 0.05,
    "jitter_ms": 60,
    "stall_rate": 0.2,
    "sound": "cough",
    "pause_ms": 700,
}


@cache
def synthesize_turn(text, rate):
    clip = synthesize(text, "en_US-bryce-medium").resample(rate)
    clip = Clip(
        clip.samples * np.float32((SPEECH_LEVEL / measure_level(compute_power_per_ms(clip))) ** 0.5), rate
    )
    return clip, [Span(0, int(clip.duration_ms))]


def to_decibels(ratio):
    return 10 * np.log10(ratio)


def report_metric(label, value, is_met):
    print(f"  {label:34}{value}  {'ok' if is_met else 'MISSED'}")
    return is_met


def measure_snr_error(text, rate, noise, seed):
    """At an SNR of 200 dB the turn is speech only, so the difference is the background."""
    speech_only_noise = noise.model_copy(update={"snr_db": 200})
    mix, speech = (
        impair_turn(*synthesize_turn(text, rate), n, partial(create_rng, seed)).clip
        for n in (noise, speech_only_noise)
    )
    background_power = np.mean(np.square(mix.samples - speech.samples))
    return to_decibels(measure_level(compute_power_per_ms(speech)) / background_power) - noise.snr_db


def check_snr():
    print("Worst error of SNR in dB, at 8, 16 and 48 kHz (TARGET within 0.5)")
    for name in BACKGROUNDS:
        for band in (False, True):
            noises = [Noise(background=name, snr_db=db, telephone_band=band) for db in (0, 10, 20, 30)]
            max_errors = [
                max(
                    abs(measure_snr_error(text, rate, n, seed))
                    for text in TURNS
                    for seed, n in enumerate(noises)
                )
                for rate in RATES
            ]
            cells = "".join(f"{error:7.2f}" for error in max_errors)
            yield report_metric(name + ", telephone band" * band, cells, max(max_errors) <= 0.5)


def check_packet_loss():
    print("Packet loss, with 99% sampling intervals")
    for rate, burst in ((0.02, 1), (0.02, 2), (0.1, 4), (0.3, 8)):
        noise = Noise(packet_loss=rate, loss_burst=burst)
        silence = Clip(np.zeros(8000 * 1000, np.float32), 8000)
        impaired = impair_turn(silence, [], noise, partial(create_rng, 0))
        frames = impaired.clip.duration_ms / 20
        # Bursts correlate adjacent packets, which widens the binomial interval.
        correlation = 1 - 1 / burst / (1 - rate)
        margin = 2.576 * (rate * (1 - rate) / frames * (1 + correlation) / (1 - correlation)) ** 0.5
        measured = len(impaired.lost) / frames
        yield report_metric(f"rate {rate} ± {margin:.4f}", f"{measured:7.4f}", abs(measured - rate) <= margin)
        margin = 2.576 * (burst * (burst - 1) / len(impaired.events)) ** 0.5
        measured = len(impaired.lost) / len(impaired.events)
        yield report_metric(
            f"  in bursts of {burst} ± {margin:.2f}", f"{measured:7.2f}", abs(measured - burst) <= margin
        )


def measure_real_time_factor(generate):
    generate(partial(create_rng, 0))  # loads the background
    start_s = time.process_time()
    generated_ms = sum(generate(partial(create_rng, seed)).clip.duration_ms for seed in range(12))
    return generated_ms / 1000 / (time.process_time() - start_s)


def check_speed():
    print("Times real time by CPU: a turn at 8, 16 and 48 kHz, then a gap (TARGET 200 or more)")
    noises = {name: Noise(preset=name) for name in get_args(Preset) if name != "clean"}
    noises |= {
        f"everything, {codec}": Noise(**ALL_IMPAIRMENTS, codec=codec) for codec in ("pcmu", "gsm", "opus")
    }
    for name, noise in noises.items():
        speeds = [
            measure_real_time_factor(partial(impair_turn, *synthesize_turn(TURNS[1], rate), noise))
            for rate in RATES
        ]
        speeds += [measure_real_time_factor(partial(impair_gap, rate, noise)) for rate in RATES]
        yield report_metric(name, "".join(f"{times:7.0f}" for times in speeds), min(speeds) >= 200)


def measure_noise_profile(clip):
    """Return each octave's fraction of the power, and the p5 and p95 of the 100 ms level, in dB."""
    power = np.abs(np.fft.rfft(clip.samples)) ** 2
    hz = np.fft.rfftfreq(len(clip.samples), 1 / clip.rate)
    octaves = np.array(
        [power[(hz >= centre / 2**0.5) & (hz < centre * 2**0.5)].sum() for centre in OCTAVES_HZ]
    )
    levels = average_blocks(compute_power_per_ms(clip), 100)
    return to_decibels(np.r_[octaves / octaves.sum(), np.percentile(levels, [5, 95]) / levels.mean()])


def compare_with_recordings(directory):
    print(
        f"{'Spectrum and dynamics in dB':36}" + "".join(f"{name:>7}" for name in (*OCTAVES_HZ, "p5", "p95"))
    )
    for name in BACKGROUNDS:
        rows = {name: measure_noise_profile(load_builtin_loop(name))}
        for path in sorted(directory.glob(f"{name}*")):
            real = measure_noise_profile(read_mono(path))
            rows |= {f"  {path.name}": real, f"  difference from {path.stem}": rows[name] - real}
        for label, row in rows.items():
            print(f"  {label:34}" + "".join(f"{db:7.1f}" for db in row))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", type=Path, metavar="FOLDER")
    directory = parser.parse_args().real
    results = [*check_snr(), *check_packet_loss(), *check_speed()]
    if directory:
        compare_with_recordings(directory)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
