"""Rewrites spelled names, letters, codes and e-mail addresses so that English TTS says each letter's name.

Espeak reads a lone A as the article, slurs hyphenated letters, and reads a run of capitals as a word.
A letter that is followed by a comma is always read as its stressed name.
"""

import re

from rig.text.numbers import spell_digits
from rig.text.phonetics import get_pronunciation

_EMAIL = r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
_START, _END = r"(?<![\w'.@])", r"(?![\w'@])"
_LETTER_RUNS = (
    r"[A-Za-z](?:-[A-Za-z])+",
    r"[A-Za-z](?: - [A-Za-z]){2,}",
    r"[A-Za-z](?:\.[A-Za-z]){2,}(?:\.(?=[,?!]| [a-z]))?",
    r"[A-Z](?: [A-Z]){2,}",
    r"[a-z](?: [a-z]){2,}",
)
_SPELLED_TOKEN = re.compile(
    rf"(?P<email>{_EMAIL})|{_START}(?:(?P<letters>{'|'.join(_LETTER_RUNS)})(?!-\d)"
    rf"|(?P<code>[A-Za-z\d]++(?:-[A-Za-z\d]++)*+)){_END}"
)
_CODE_CUE = re.compile(r"(?i)\b(?:code|reference|confirmation|locator|plate|id)(?: number)?(?: is)?[ :#]+$")
_TIME_OR_ORDINAL = re.compile(r"\d(?:[AP]M|ST|ND|RD|TH)\b")
_EMBEDDED_RUN = re.compile(r"\b[A-Z](?:-[A-Z]){2}\b")
_LOWERCASE_A = re.compile(r"(?<![A-Za-z])a(?![A-Za-z])")
_MAX_INITIALISM_LENGTH = 3
_PRONOUNCED_DOMAINS = frozenset({"com", "org", "net", "edu", "gov", "co"})
_EMAIL_SIGNS = {".": "dot", "@": "at", "_": "underscore", "-": "dash", "+": "plus"}


def separate_letters(text: str) -> str:
    """Put a comma between the letters of each spelled word and code. Run this before verbalizing numbers."""
    return _SPELLED_TOKEN.sub(_rewrite_token, text)


def _rewrite_token(match: re.Match[str]) -> str:
    token = match[0]
    if match["email"]:
        spoken = " ".join(map(_spell_email_part, re.findall(r"\d+|[^\W\d_]+|.", token)))
        # Without a pause, "dot A" and "smith at" would each merge into one word.
        return re.sub(r"(?<=[a-z]) (?=(?:[AEIOU]|at)\b)", ", ", spoken)
    if match["letters"]:
        return ", ".join(filter(str.isalpha, token.upper()))
    if _is_misread_code(token, match.string[max(0, match.start() - 30) : match.start()]):
        parts = re.findall(r"\d+|[A-Z]", token)
        return ", ".join(spell_digits(part) if part.isdecimal() else part for part in parts)
    if _EMBEDDED_RUN.search(token):  # O-apostrophe-B-R-I-E-N
        return token.replace("-", ", ")
    # The "a" of a lowercase code such as a1b2 is a letter. That of "2-a-day" is not.
    is_code = token.isalnum() and re.search(r"\d", token) and not re.search(r"[a-z]{4}", token)
    return _LOWERCASE_A.sub("A", token) if is_code else token


def _is_misread_code(token: str, preceding_text: str) -> bool:
    """Whether `token` is an uppercase code that the verbalizer's rule for short codes does not cover."""
    if not token.isupper() or _TIME_OR_ORDINAL.search(token):
        return False
    long_runs = re.findall(rf"[A-Z]{{{_MAX_INITIALISM_LENGTH + 1},}}", token)
    if not (re.search(r"\d", token) or (long_runs and _CODE_CUE.search(preceding_text))):
        return False
    if long_runs:  # the letters of SUMMER20 or COVID-19 are a word
        return not all(get_pronunciation(run.lower()) or run == "COVID" for run in long_runs)
    return bool(re.search(r"[A-Z\d]-[A-Z]", token))


def _spell_email_part(part: str) -> str:
    if part.isdecimal():
        return spell_digits(part)
    if not (part.isascii() and part.isalpha()):
        return _EMAIL_SIGNS.get(part, part)
    word = part.lower()
    is_initialism = len(word) == 1 or (
        len(word) <= _MAX_INITIALISM_LENGTH
        and word not in _PRONOUNCED_DOMAINS
        and not get_pronunciation(word)
    )
    return ", ".join(part.upper()) if is_initialism else part


# A capital A is the article at the start of a sentence, and before a capitalized word: "I WANT A REFUND".
_LETTER_A = re.compile(
    r"(?<![\w'])(?:"
    r"(?:(?<=[\w,] )|(?<=\w-))A(?= (?![A-Z][A-Za-z])\w)"
    r"|A(?= (?:for|like|is|and|or|dot|dash|at|underscore|plus|[B-HJ-Z](?![\w-]))\b)"
    r"|[Aa](?= as in\b))"
)


def mark_letter_a(text: str) -> str:
    """Put a comma after each A that is a letter and not the article. Run this after verbalizing numbers."""
    return _LETTER_A.sub("A,", text)
