"""Classifies the end of the agent's speech: does it yield the turn, or is more speech likely?"""

import re
from typing import Literal

from rapidfuzz import fuzz

from rig.text.dialog_acts import is_goodbye
from rig.text.language import get_language
from rig.text.matching import contains_phrase_or_homophone, to_spoken_form
from rig.text.tokenizer import split_sentences

TurnCue = Literal["question", "request", "goodbye", "notice", "menu", "statement"]

_TAIL_LENGTH = 400
_QUESTION_MARK = re.compile(r"[?\uff1f\u061f]\W*$")
# A recognizer often ends a question with a full stop. Subject-auxiliary inversion still identifies it.
_INVERSION = re.compile(
    r"(?i)(?:^|, )(?:(?:and|so|or) )?(?:(?:what|which|how|when|where|who)(?: \w+){0,2} )?"
    r"(?:am|is|are|do|does|did|can|could|may|shall|should|will|would) (?:i|you|we|it|th(?:is|at|ere))\b"
)
_REQUEST = re.compile(
    r"(?i)(?:^|, |\bplease |\bjust )(?:tell (?:me|us)|let (?:me|us) know|go ahead|say|spell|state|provide"
    r"|give (?:me|us) (?:your|the)|enter|repeat|confirm)\b|\bi (?:just )?need your\b"
)
_LANGUAGE_OPTION = (
    r"\b(?:para|pour|für|per|en) (?:[\w']+ ){0,2}(?:l')?"
    r"(?:espa[nñ]ol|fran[cç]ais|deutsch|italiano|portugu[eê]s)\b"
)
_MENU = re.compile(
    r"(?i)\b(?:press|dial|oprim[ae]|presion[ae]|marque|pulse|appuyez|tapez|composez|faites|drücken|wählen"
    r"|prem(?:a|i|ere)|digit[aei]|pressione|tecle)\b(?:\W+\w+){0,2}?\W+"
    r"(?:\d|(?:zero|one|two|three|four|five|six|seven|eight|nine|star|pound|hash|cero|uno|dos|tres|nueve|un"
    r"|deux|trois|eins|zwei|drei|due|tre|um|dois|três)\b)"
    rf"|\b(?:menu|options) (?:has|have) (?:\w+ )?changed\b|{_LANGUAGE_OPTION}"
)
_NOTICE = re.compile(
    r"(?i)\b(?:calls?|conversations?|line)\b.{0,40}\b(?:recorded|monitored|transcribed)\b"
    r"|\brecorded (?:line|call)\b|\brecord(?:ing)? (?:this|the|your|all|our) calls?\b"
    r"|\b(?:quality|training) (?:\w+ ){0,3}purposes\b|\bquality assurance\b|\bprivacy (?:policy|notice)\b"
    r"|\bemergency\b.{0,40}\b(?:hang up|dial|call)\b|\b(?:stay|remain) on the line\b"
    r"|\bcall (?:is important|will be answered|is being (?:connected|transferred))\b"
    r"|\b(?:grabad|gravad|monitoread)[ao]s?\b|\benregistrée?s?\b|\baufgezeichnet\b|\bregistrat[ae]\b"
)
_GREETING = re.compile(
    r"(?i)\b(?:hi|hello|hey|good (?:morning|afternoon|evening)|welcome|for calling|my name|you.ve reached"
    r"|hola|bienvenid[oa]s?|por llamar|bonjour|bienvenue|hallo|willkommen|olá|buongiorno)\b"
)


def classify_turn_cue(transcript: str) -> TurnCue:
    """Classify the last sentence. A question mark works in any language; the rest is mainly English."""
    sentence = "".join(split_sentences(transcript[-_TAIL_LENGTH:])[-1:])
    if _QUESTION_MARK.search(sentence) or _INVERSION.search(sentence):
        return "question"
    if is_goodbye(sentence):
        return "goodbye"
    return "request" if _REQUEST.search(sentence) else "statement"


def classify_opening_cue(transcript: str) -> TurnCue:
    """Like `classify_turn_cue`, but a notice or a menu lasts until a greeting, a question or a request."""
    for sentence in reversed(_split_opening_sentences(transcript)):
        if _INVERSION.search(sentence):
            break
        if _MENU.search(sentence):
            return "menu"
        if _NOTICE.search(sentence):
            return "notice"
        if is_greeting(sentence):
            break
    return classify_turn_cue(transcript)


def contains_notice(transcript: str) -> bool:
    """Whether `transcript` has a notice or a menu."""
    return bool(_NOTICE.search(transcript) or _MENU.search(transcript))


def has_salutation(transcript: str) -> bool:
    return bool(_GREETING.search(transcript))


def is_greeting(transcript: str) -> bool:
    """Whether `transcript` has a salutation, or ends in a question or a request."""
    return has_salutation(transcript) or classify_turn_cue(transcript) in ("question", "request")


def _split_opening_sentences(transcript: str) -> list[str]:
    """The words after a language option are in that language, so their punctuation is unreliable."""
    return split_sentences(re.sub(rf"(?i)({_LANGUAGE_OPTION})\W+", r"\1, ", transcript[-_TAIL_LENGTH:]))


_MIN_PHRASE_SIMILARITY = 85
_MIN_APPROXIMATE_LENGTH = 12
"""In a shorter phrase, one different letter can make another word."""


def contains_approximate_phrase(transcript: str, phrase: str, language: str) -> bool:
    """Tolerates the spelling errors of a first-pass transcript, but no difference in a number."""
    if contains_phrase_or_homophone(transcript, phrase, language):
        return True
    expected, actual = to_spoken_form(phrase, language), to_spoken_form(transcript, language)
    if not _MIN_APPROXIMATE_LENGTH <= len(expected) <= len(actual) or get_language(language).code != "en":
        return False
    match = fuzz.partial_ratio_alignment(expected, actual, score_cutoff=_MIN_PHRASE_SIMILARITY)
    if not match:
        return False
    digit_names = set(to_spoken_form("0 1 2 3 4 5 6 7 8 9", language).split())
    return digit_names & set(expected.split()) <= set(actual[match.dest_start : match.dest_end + 4].split())
