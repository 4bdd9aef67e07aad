"""Rule-based classification of production calls: intents, requests for a human and transfer announcements."""

import hashlib
import re
import string
import zlib
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

import orjson

from rig.config.quality import QualitySettings
from rig.store import quality as stored
from rig.store.store import Store
from rig.text.language import normalize_unicode, parse_word_set, remove_accents
from rig.text.variants import split_comparable_words

LANGUAGES = ("en", "es", "fr", "de", "it", "pt", "nl")

_BREAK = "_"
"""Marks the end of a sentence or turn."""
_PUNCTUATION = bytes.maketrans(
    string.punctuation.encode(),
    "".join("\n" if character in ".!?;" else " " for character in string.punctuation).encode(),
)

_MODIFIERS = (
    r"(?:(?:an?|the|your|one|of|some|any|real|live|actual|human|proper|shift|store|support|sales) ){0,4}"
)
_ROLE = (
    r"(?:human(?! resources)(?: being)?|(?:real|live|actual) (?:person|people)|agent|representative|rep"
    r"|operator|manager|supervisor|receptionist|advis[eo]r|customer (?:service|support|care))s?"
)
_ANYONE = (
    rf"{_MODIFIERS}(?:{_ROLE}|person|people|some(?:one|body)|any(?:one|body)|staff|(?:team )?member|employee"
    r"|associate|colleague|specialist|technician|nurse|pharmacist|boss|front desk|reception|whoever)"
)
_FILLER = r"(?:please|no|yes|just|um|uh|now|ugh|ok|okay|hello|hi|i said|thanks|thank you) "
_HUMAN_REQUEST = re.compile(
    "|".join(
        (
            rf" (?:speak|talk|chat|deal) (?:directly )?(?:to|with) {_ANYONE} ",
            rf" (?:connect|put|pass|forward|switch|patch|hand|send) me (?:through |over |on )?"
            rf"(?:to|with|onto) {_ANYONE} ",
            rf" (?:transfer me|put me through|i be transferred)(?: (?:to|with) {_ANYONE}| please| now| _) ",
            r" (?:get|give me|get me|find me|want|need|id like|would like"
            rf"|prefer|i have|put) {_MODIFIERS}{_ROLE}"
            r"(?: _| please| now| right| on | to | not| instead| here| who| or | i )",
            rf" is there {_ANYONE} (?:\w+ ){{0,2}}(?:(?:i|we) (?:can|could)|to) (?:talk|speak) ",
            rf" is (?:there )?{_MODIFIERS}{_ROLE} (?:available|there|around) ",
            rf" (?:have|can|could) {_ANYONE} (?:please )?(?:call|ring|phone) me ",
            rf" _ (?:{_FILLER})*(?:{_MODIFIERS}{_ROLE} ){{1,4}}(?:{_FILLER})*_ ",
            r" (?:hablar|falar|pase\w*|pasa\w*|comunica\w*|transfi\w+) (?:me )?(?:con|com|a|para) (?:\w+ )?"
            r"(?:persona|pessoa|humano|agente|operador|representante|asesor|atendente"
            r"|gerente|alguien|alguem)a? ",
            r" (?:parler (?:a|avec)|passez moi) (?:\w+ ){0,2}"
            r"(?:personne|humain|conseill\w+|operat\w+|agent|responsable|quelquun) ",
            r" (?:mit|zu|einen|einem) (?:\w+ ){0,2}(?:menschen|mitarbeiter\w*|person|jemandem|berater\w*) "
            r"(?:sprechen|reden|verb[iu]nden) ",
            r" verbinden sie mich ",
            r" (?:parlare con|mi passi|passami) (?:\w+ )?"
            r"(?:persona|\w*operat\w+|umano|qualcuno|responsabile) ",
            r" (?:mens|medewerker|persoon|iemand) (?:\w+ )?(?:spreken|praten) ",
            r" _ (?:agente|operador|atendente|conseiller|operateur|mitarbeiter|operatore|medewerker) "
            r"(?:por favor |bitte |per favore )?_ ",
        )
    )
)
_NEGATED_OR_PAST = re.compile(
    r" (?:(?:dont|didnt|never|no|not|without) (?:really )?(?:want|wanna|need|have|having|asking|trying)"
    r"|(?:dont|do not|didnt|never|not)|tried|did (?:i|you)|i did|got|was (?:able|told)"
    r"|no (?:quiero|necesito)|nao (?:quero|preciso)|veux pas|non voglio|nicht|geen|niet)(?: ?to| de)? ?$"
)
_REQUEST_KEYWORDS = parse_word_set(
    "speak talk chat deal connect put pass forward switch patch hand send transfer transferred call ring"
    " phone human humans person people agent agents representative representatives rep operator manager"
    " supervisor receptionist advisor adviser customer hablar falar con com para agente operador atendente"
    " parler passez conseiller operateur sprechen reden verbinden verbunden mitarbeiter passi passami"
    " operatore spreken praten medewerker"
)
"""Every match of the request pattern contains one of these words, so most sentences skip the search."""
_TRANSFER_ANNOUNCEMENT = re.compile(
    r" (?:(?:i ?(?:ll|will|m|am)|let me|while i|going to) (?:(?!not |unable |cant )\w+ ){0,3}?"
    r"(?:transfer(?:ring)? (?:you|your call)|connect(?:ing)? you|put(?:ting)? you through)"
    r"|_ (?:\w+ )?(?:transferring|connecting) you) "
)


def normalize_text(text: str) -> str:
    """Lower-case words between single spaces, without accents or apostrophes."""
    is_ascii = text.isascii()
    if not is_ascii:
        text = remove_accents(normalize_unicode(text))
    stripped = text.encode().translate(_PUNCTUATION, b"'").decode().replace("\n", f" {_BREAK} ")
    return f" {' '.join(stripped.lower().split() if is_ascii else split_comparable_words(stripped))} "


def is_human_request(text: str) -> bool:
    """`text` must be the output of `normalize_text`."""
    if _REQUEST_KEYWORDS.isdisjoint(text.split()):
        return False
    sentences = (
        f" {_BREAK}{sentence}{_BREAK} "
        for sentence in text.split(_BREAK)
        if not _REQUEST_KEYWORDS.isdisjoint(sentence.split())
    )
    return any(
        not _NEGATED_OR_PAST.search(sentence, 0, match.start())
        for sentence in sentences
        for match in _HUMAN_REQUEST.finditer(sentence)
    )


def is_transfer_announcement(text: str) -> bool:
    return bool(_TRANSFER_ANNOUNCEMENT.search(f" {_BREAK}{text}"))


_VERSION = 1
"""Increment this when the rules' results change, so that all calls are assessed again."""


def compute_config_hash(*parts: object) -> str:
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]


def compute_text_checksum(texts: Iterable[str | None]) -> str:
    """Return a checksum that detects changed text, but is too short to reveal the text."""
    return f"{zlib.crc32(orjson.dumps(list(texts))):x}"


class RuleClassifier:
    def __init__(self, settings: QualitySettings) -> None:
        self._intents = [
            (name, phrase)
            for name, phrases in settings.intents.items()
            for phrase in _normalize_phrases(phrases)
        ]
        self._person_phrases = _normalize_phrases(settings.person_phrases)
        self.config_hash = compute_config_hash(_VERSION, settings.intents, settings.person_phrases)

    def assess_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Take the call as parsed JSON, which is much faster to load than a `Call`."""
        texts, language = [turn["text"] for turn in call["turns"]], call["language"][:2].lower()
        caller_texts = _get_speaker_texts("caller", call)
        text = normalize_text("\n".join(filter(None, caller_texts)))
        is_understood = (
            any(texts) and None not in caller_texts and (self._person_phrases or language in LANGUAGES)
        )
        asks = is_human_request(text) or any(map(text.__contains__, self._person_phrases))
        announces = None
        if call["ended"]["reason"] == "unknown" and language == "en" and is_understood:
            announces = is_transfer_announcement(
                normalize_text(["", *filter(None, _get_speaker_texts("agent", call))][-1])
            )
        intents = {name: None for name, phrase in self._intents if phrase in text}
        return {
            "rules": self.config_hash,
            "words": compute_text_checksum(texts),
            "draw": stored.compute_draw(call["origin"]["key"]),
            "has_request": any(caller_texts),
            "asks_for_person": asks or (False if is_understood else None),
            "announces_transfer": announces,
            "intents": orjson.dumps(list(intents)).decode(),
        }


def classify_calls(
    store: Store,
    settings: QualitySettings,
    since: datetime | None = None,
    until: datetime | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> None:
    """Assess the calls that are new, changed, or were assessed with a different rules hash."""
    classifier, done_count = RuleClassifier(settings), 0
    for batch in stored.find_unassessed_calls(store, classifier.config_hash, since, until):
        rows = [
            {"number": number, "changes": changes, **classifier.assess_call(orjson.loads(record))}
            for number, changes, record in batch
        ]
        stored.save_assessments(store, rows)
        progress(f"Assessing: {(done_count := done_count + len(rows)):,} calls done")


def _normalize_phrases(phrases: Iterable[str]) -> list[str]:
    return [normalize_text(phrase.strip(".!?; \n")) for phrase in phrases]


def _get_speaker_texts(speaker: str, call: dict[str, Any]) -> list[str | None]:
    return [turn["text"] for turn in call["turns"] if turn["speaker"] == speaker and turn["kind"] == "speech"]
