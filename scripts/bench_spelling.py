"""Checks by recognition that names, letters, codes, addresses, dates and numbers are spoken as written.

    python scripts/bench_spelling.py [--voices NAME…] [--kinds KIND…] [--model NAME] [--mistakes]

Each text is synthesized as a caller's turn in each built-in English voice, sent through 8 kHz mu-law, and
transcribed by Whisper with no prompt. The transcript must contain the expected characters, ignoring case,
punctuation and spacing. A miss can also be the recognizer's, so read the transcripts with --mistakes.
"""

import argparse
import re
import time
from collections import Counter

from bench_recognition import apply_telephone_channel

from rig.caller.synthesis import render_clean_audio
from rig.speech.analysis import RecognizerConfig
from rig.speech.voices import SHORT_NAMES
from rig.speech.whisper_models import locate_whisper
from rig.suite.scenario import Step
from rig.text.matching import contains_phrase
from rig.text.numbers import DIGIT_NAMES

CASES = {
    "names": {
        "The last name is spelled N-O-V-A-K.": "NOVAK",
        "That is spelled M-A-R-I-A, thank you.": "MARIA",
        "It is spelled H A S S A N.": "HASSAN",
        "My name is Laura Novak.": "Novak",
    },
    "letters": {"I am on plan A now.": "plan A now", "It starts with A as in apple.": "with A as"},
    "codes": {"The code is AB-773.": "AB773", "The reference is XKAR4829.": "XKAR4829"},
    "addresses": {"It is j.a.smith@gmail.com.": "j.a.smith@gmail.com"},
    "dates": {"I was born on 03-05-1985.": "March 5, 1985"},
    "numbers": {"My number is 415-555-0142.": "4155550142"},
}
_SPOKEN_SIGNS = DIGIT_NAMES | {"dot": "", "at": "", "dash": ""}


def normalize_characters(text: str) -> str:
    return "".join(_SPOKEN_SIGNS.get(word, word) for word in re.findall(r"[a-z]+|\d+", text.lower()))


def is_recognized(transcript: str, expected: str) -> bool:
    is_substring = normalize_characters(expected) in normalize_characters(transcript)
    return is_substring or contains_phrase(transcript, expected, "en")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--voices", nargs="+", choices=SHORT_NAMES, default=list(SHORT_NAMES))
    parser.add_argument("--kinds", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--mistakes", action="store_true", help="print each transcript that does not match")
    arguments = parser.parse_args()
    recognizer = RecognizerConfig(locate_whisper(arguments.model))
    cases = [(kind, *case) for kind in arguments.kinds for case in CASES[kind].items()]
    totals: Counter[str] = Counter()
    for voice in arguments.voices:
        recognized_count = 0
        for kind, text, expected in cases:
            clip, _ = render_clean_audio(Step(say=text, voice=voice), "en", 8000, keys_as_tones=False)
            assert clip
            transcript = recognizer.transcribe([apply_telephone_channel(clip)], "en")[0] or ""
            is_match = is_recognized(transcript, expected)
            recognized_count += is_match
            totals[kind] += is_match
            if arguments.mistakes and not is_match:
                print(f"  {voice}: {text!r} was transcribed as {transcript!r}")
        print(f"{voice}: {recognized_count} of {len(cases)}", flush=True)
    for kind in arguments.kinds:
        print(f"{kind}: {totals[kind]} of {len(CASES[kind]) * len(arguments.voices)}")
    print(f"{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
