"""Finds runs of spelled letters in an English transcript, and cues that spelling is intentional."""

import re

# A recognizer writes letter names in upper case, with arbitrary separators.
_LETTER_RUN = re.compile(r"\b[A-Z]+(?:[ ,.-]{1,2}[A-Z]+\b)*\b")
_SPELLING_CUE = re.compile(
    r"(?i)@|\b(?:spel+\w*|letters?|alphabet\w*|characters?|(?:sur|user)?names?|e-?mail|address|street|dot"
    r"|website|url|\w*codes?|reference|confirm\w*|password|id|number|serial|plate|key|as in|correct|right\?"
    r"|read (?:\w+ )?back|repeat|again)(?!\w)"
)


def find_longest_letter_run(text: str) -> str:
    """Return the letters of the longest upper-case run in `text`, without separators."""
    return max((re.sub(r"[^A-Z]", "", run) for run in _LETTER_RUN.findall(text)), key=len, default="")


def has_spelling_cue(text: str) -> bool:
    """Whether `text` mentions spelling, a read-back, or a value that is commonly spelled."""
    return bool(_SPELLING_CUE.search(text))
