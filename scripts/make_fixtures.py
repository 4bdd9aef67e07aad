"""Generate the clips in audio_fixtures/. They are synthesized, and contain no third-party data."""

from pathlib import Path

import beds
import soundfile

from rig.speech.tts import synthesize

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "audio_fixtures"


def main():
    caller = synthesize("A cheeseburger and fries, please.", "en_US-kristin-medium").resample(16000)
    soundfile.write(
        OUTPUT_DIRECTORY / "caller-order.flac", caller.samples * 0.5, caller.rate, subtype="PCM_16"
    )
    for name in ("office", "typing", "music"):
        clip = beds.scale_to_dbfs(beds.GENERATORS[name](8, 8000), -30)
        soundfile.write(OUTPUT_DIRECTORY / f"{name}.flac", clip.samples, clip.rate, subtype="PCM_16")


if __name__ == "__main__":
    main()
