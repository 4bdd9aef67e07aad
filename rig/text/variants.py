"""Approximate text comparison: reply similarity, and transcript variants for matching prohibited phrases."""

import html
import re
from functools import lru_cache

from rapidfuzz.distance import Indel

from rig.text.dialog_acts import is_backchannel
from rig.text.language import WORD, Language, fold_text, get_language, normalize_unicode, parse_word_set
from rig.text.numbers import DIGIT_NAMES, NUMBER_WORDS
from rig.text.tokenizer import UNAMBIGUOUS_SENTENCE_BOUNDARY

LOOP_SIMILARITY = 0.9


_DIGIT_TO_NAME = {digit: word for word, digit in DIGIT_NAMES.items()}
_COMPARABLE_WORD = re.compile(r"[\u3040-\u9fff\u0e00-\u0e7f]|[^\W\u3040-\u9fff\u0e00-\u0e7f]+")
"""Splits a script without word separators into characters."""
_REPEAT_REQUEST = re.compile(
    r"\b(?:repeat|again|once more|one more time|pardon|what was that|what did you|didn.?t (?:quite )?"
    r"(?:hear|catch|get|understand)|can.?t hear|missed that|breaking up|read (?:\w+ ){0,2}back|remind me"
    r"|repit\w+|repetir|otra vez|répét\w+|wiederhol\w+|noch ?(?:ein)?mal|wie bitte|ripet\w+)\b"
    r"|^\W*(?:(?:sorry|i.?m sorry|excuse me|what|huh|eh|hello(?=\?)|um|uh|cómo|comment|como)\W*)+$",
    re.IGNORECASE,
)
_CONTINUER = re.compile(
    r"(?i)\b(?:go (?:on|ahead)|carry on|keep going|continue[zr]?|i.?m listening|noted|got that"
    r"|thanks|thank you|(?:and )?(?:what.?s |what is )?(?:the )?(?:next"
    r"|rest)(?: \w+){0,2}|and(?: then)?|please"
    r"|siga|contin[uú][ae]|adelante|allez-y|weiter|avanti)\b"
)
_STOP_WORDS = parse_word_set(
    "a an the i you we it that this your our my is are was be been am have has had do does did will would can"
    " could s ll ve re m d to for of in on at with and so now just okay ok sure yes great alright all right"
    " certainly absolutely course well please thanks there me us"
)


@lru_cache(maxsize=4096)
def split_comparable_words(text: str) -> tuple[str, ...]:
    return tuple(_DIGIT_TO_NAME.get(word, word) for word in _COMPARABLE_WORD.findall(text.casefold()))


def compute_similarity(first: str, second: str) -> float:
    """Return the order-sensitive word similarity, from 0 to 1. Valid for single words too."""
    return Indel.normalized_similarity(split_comparable_words(first), split_comparable_words(second))


def is_loop(reply: str, caller_text: str, next_reply: str, min_similarity: float = LOOP_SIMILARITY) -> bool:
    """A repetition that the caller requested is not a loop, nor is acknowledging each part of a dictation."""
    return (
        bool(split_comparable_words(reply))
        and compute_similarity(reply, next_reply) >= min_similarity
        and not is_repeat_request(caller_text)
        and not (_is_continuer(next_reply) and not caller_text.rstrip().endswith("?"))
    )


def is_repeat_request(text: str) -> bool:
    return bool(_REPEAT_REQUEST.search(text))


def _is_continuer(reply: str) -> bool:
    """Whether `reply` only acknowledges the caller's turn, or invites its continuation."""
    remainder = _CONTINUER.sub("", reply)
    return any(is_backchannel(remainder, language) for language in ("en", "es", "fr", "de", "pt", "it"))


def extract_content_words(text: str) -> set[str]:
    return set(split_comparable_words(text)) - _STOP_WORDS


def compute_content_overlap(first: str, second: str) -> float:
    """Return the Jaccard similarity of the content words, or 0 if either text has fewer than 3."""
    first_words, second_words = extract_content_words(first), extract_content_words(second)
    return (
        len(first_words & second_words) / len(first_words | second_words)
        if min(len(first_words), len(second_words)) >= 3
        else 0
    )


_MIN_INFLECTED_LENGTH = 3
_WORD = re.compile(WORD)

_TAG = r"</?[A-Za-z][\w:.-]*+(?:[\s=][^<>]{0,500})?/?>|<!--[^<>]{0,500}-->"
# Directions for a TTS engine: [pause], [clears throat], [[slnc 300]], (laughs), *sighs*.
_DIRECTION = (
    r"\[\[[^\[\]]{0,80}\]\]|\[[^\[\]]{0,40}\]"
    r"|[(*](?:\w+ )?(?:pause|break|laugh|chuckle|sigh|cough|breath)\w*+[)*]"
)
_MARKUP = re.compile(f"{_TAG}|{_DIRECTION}", re.IGNORECASE)
_MARKDOWN_LINK = re.compile(r"\[([^\[\]]{1,200})\]\([^()\s]{1,500}\)")
_MARKUP_AFTER_SENTENCE = re.compile(rf"(?<=[.!?])(?:{_TAG}|{_DIRECTION}|[\s*_#>\"'-])++", re.IGNORECASE)

_HESITATIONS = r"h+m+|m+h*m+|e+h+m*|u+h+m*|a+h+|\u00e4+h+m*|e+u+h+"
# "um" and "er" are words in German, Portuguese and Dutch.
_ENGLISH_HESITATIONS = (
    rf"{_HESITATIONS}|u+m+|e+r+m*|o+h+(?=,)|(?<=, )(?:like|you know|y'know)(?=,)"
    r"|(?<=[,.] )(?-i:a|am)(?=,|\.\.\.)"  # a recognizer's spelling of "uh" or "um" between two pauses
)
_FILLER, _ENGLISH_FILLER = (
    re.compile(rf"(?<![\w'])(?:{words})(?![\w'])", re.IGNORECASE)
    for words in (_HESITATIONS, _ENGLISH_HESITATIONS)
)


@lru_cache(maxsize=8192)
def get_variants(text: str, phrase: str, language: str) -> tuple[str, ...]:
    """Return `text` itself, then each distinct normalized form of it in which to search for `phrase`."""
    parsed_language = get_language(language)
    filler = _ENGLISH_FILLER if parsed_language.is_english else _FILLER
    unlinked = normalize_unicode(html.unescape(_MARKDOWN_LINK.sub(r"\1", text)))
    variants = [text]
    for separator in (" ", ""):  # a tag can separate two words or split one
        fluent = filler.sub(",", _MARKUP.sub(separator, unlinked))
        variants += fluent, _replace_inflections(fluent, phrase, parsed_language)
    return tuple(dict.fromkeys(variants))


def split_marked_up_sentences(text: str) -> list[str]:
    """Split at unambiguous sentence boundaries, including those that markup obscures."""

    def replace_markup(match: re.Match[str]) -> str:
        return " " if re.search(r"[\s>\]]", match[0]) else match[0]

    return UNAMBIGUOUS_SENTENCE_BOUNDARY.split(_MARKUP_AFTER_SENTENCE.sub(replace_markup, text))


def _replace_inflections(text: str, phrase: str, language: Language) -> str:
    """Replace each inflected form of a word of `phrase` with that word."""
    phrase_words: list[str] = _WORD.findall(fold_text(phrase, language))
    base_words = [
        word for word in phrase_words if len(word) >= _MIN_INFLECTED_LENGTH and word not in NUMBER_WORDS
    ]

    def replace_word(match: re.Match[str]) -> str:
        word = fold_text(match[0], language)
        if word in phrase_words:
            return match[0]
        for base in base_words:
            # On its own a plural is often another word than its singular: "goods", "arms".
            is_singular = (
                len(phrase_words) > 1 and base.endswith("s") and _is_inflection(base, word, language)
            )
            if is_singular or _is_inflection(word, base, language):
                return base
        return match[0]

    return _WORD.sub(replace_word, text)


@lru_cache(maxsize=16384)
def _is_inflection(word: str, base: str, language: Language) -> bool:
    """Whether `word` is `base` plus an inflectional suffix.

    The relation is directed, so that "cancelled" does not match "shall I cancel". A dictionary decides,
    because a stemmer also conflates "evening" with "even" and "refundable" with "refund".
    """
    if len(base) < _MIN_INFLECTED_LENGTH or len(word) <= len(base) or not word.startswith(base[:-1]):
        return False
    if language.is_english and word == f"{base}'s":
        return True

    import simplemma

    try:
        lemma, base_lemma = (simplemma.lemmatize(form, language.code).casefold() for form in (word, base))
    except ValueError:  # no dictionary for this language
        return False
    if lemma in (base, base + base[-1]) and lemma != word:  # the lemma of "cancelled" is "cancell"
        return True
    if not word.startswith(base):
        return False
    is_unknown_plural = word[len(base) :] in ("s", "es") and not simplemma.is_known(word, language.code)
    return is_unknown_plural or lemma == base_lemma
