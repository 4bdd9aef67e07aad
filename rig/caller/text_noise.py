"""Text noise: simulated ASR errors and disfluencies in the caller's words."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Literal

from rig.caller.audio_noise import StreamFactory
from rig.record.turn import Edit
from rig.suite.noise import Noise
from rig.text.language import WORD, Language, fold_text, get_language, parse_word_set
from rig.text.lexicon import CONTRACTIONS, MEASURES, SPELLINGS
from rig.text.matching import to_spoken_form
from rig.text.numbers import NUMBER_WORDS, spell_digits
from rig.text.phonetics import Phonemes, find_phonetic_neighbours, get_pronunciation
from rig.text.tokenizer import SENTENCE_TERMINATOR, TextSpan, split_spans

_NEGATIONS = parse_word_set(
    "no not non never none nor neither nothing nobody nowhere nope nah uh-uh nuh-uh mm-mm ain't aint shan't"
    " without except hardly barely unless instead hold skip off minus"
) | {written for written, words in CONTRACTIONS.items() if "not" in words}
_QUANTITIES = NUMBER_WORDS | parse_word_set(
    "oh point half quarter dozen couple pair single double triple once twice"
)
_AFFIRMATIVES = parse_word_set("yes yeah yep yup uh-huh mm-hmm")
_UNITS = MEASURES | parse_word_set("am pm a.m p.m o'clock")
_ENDINGS = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"), ("'s", ""))
_IRREGULAR = {"children": "child", "people": "person", "feet": "foot", "teeth": "tooth", "mice": "mouse"}


class MeaningGuard:
    """Identifies words that must not change, so that noise cannot fail an agent that acted correctly."""

    def __init__(self, language: str, protected: Collection[str], negations: Collection[str]) -> None:
        self._tag, self._language = language, get_language(language)
        self._stems = {stem for phrase in protected for stem in self._get_text_stems(phrase, joined=True)}
        self._negations = {
            word for phrase in negations for word in _split_words_keeping_apostrophes(phrase, self._language)
        }

    def mark_protected(self, tokens: list[TextSpan]) -> list[bool]:
        """Return, for each token of a turn, whether it must stay unchanged."""
        is_protected = [self._is_significant(token) for token in tokens]
        for index, (left, right) in enumerate(pairwise(tokens)):
            # "Cheese burger" for "cheeseburger", and the letter of "A 17".
            is_code = left.key == "a" and right.is_number
            if is_code or self._stems & self._get_word_stems([left.key + right.key]):
                is_protected[index] = is_protected[index + 1] = True
            # Dropping the word between two numbers would merge them.
            if index and tokens[index - 1].is_number and right.is_number:
                is_protected[index] = True
            if left.is_number and right.key in _UNITS:
                is_protected[index + 1] = True
            # Protect the two words that a negation or quantity applies to: "without salt".
            if self._stems and (left.is_number or self._is_negation(left)):
                is_protected[index + 1 : index + 3] = [True] * len(is_protected[index + 1 : index + 3])
        return is_protected

    def adds_meaning(self, text: str) -> bool:
        """Whether `text` would add meaning, in writing or as a homophone: "know" sounds like "no"."""
        return any(
            self._is_significant(token)
            or (
                self._language.is_english
                and get_pronunciation(token.key) in _get_significant_pronunciations()
            )
            for token in split_spans(text, self._language)
        )

    def _is_negation(self, token: TextSpan) -> bool:
        return token.key in self._negations or (self._language.is_english and token.key in _NEGATIONS)

    def _is_significant(self, token: TextSpan) -> bool:
        words = {token.key, *_split_words_keeping_apostrophes(token.key, self._language)}
        words |= {part for word in words for part in re.findall(r"\w+'|(?<=')\w+", word)}  # French n'ai
        if token.is_number or words & self._negations or self._stems & self._get_text_stems(token.key):
            return True
        if not self._language.is_english:
            return False
        is_spelt_letter = len(token.key) == 1 and token.key not in "ai"
        return is_spelt_letter or bool(
            words & (_NEGATIONS | _AFFIRMATIVES) or self._get_word_stems(words) & _QUANTITIES
        )

    def _get_text_stems(self, text: str, *, joined: bool = False) -> set[str]:
        forms = [
            _split_words_keeping_apostrophes(form, self._language)
            for form in (text, to_spoken_form(text, self._tag))
        ]
        words = [word for form in forms for word in form]
        if joined:
            words += [left + right for form in forms for left, right in pairwise(form)]
        return self._get_word_stems(words)

    def _get_word_stems(self, words: Iterable[str]) -> set[str]:
        """Inflections of a word share a stem. So do a few unrelated words, which only protects more."""
        stems = set()
        for word in words:
            stems.add(word)
            if self._language.is_english:
                stems |= {word.removesuffix(end) + stem for end, stem in _ENDINGS if word.endswith(end)}
                stems |= {_IRREGULAR.get(word, word), *SPELLINGS.get(word, ()), *CONTRACTIONS.get(word, ())}
            else:
                stems |= {word[:-cut] for cut in (1, 2) if len(word) - cut >= 3}
        return stems - {""}


def _split_words_keeping_apostrophes(text: str, language: Language) -> list[str]:
    return re.findall(rf"(?:{WORD})(?:'(?!\w))?", fold_text(text, language))


@cache
def _get_significant_pronunciations() -> set[Phonemes]:
    return set(map(get_pronunciation, _NEGATIONS | _QUANTITIES)) - {()}


EditKind = Literal["drop", "digits", "sound_alike", "filler"]

# Probabilities at `noise.text: 1`, per eligible word or number, and per turn for a filler.
_EDIT_PROBABILITIES: dict[EditKind, float] = {"drop": 0.2, "digits": 1, "sound_alike": 0.35, "filler": 0.8}
_FILLERS = ("um", "uh", "hello?")


@dataclass(frozen=True)
class DistortedText:
    text: str
    edits: list[Edit]


def validate_text_noise(noise: Noise, language: str) -> str | None:
    words = noise.words
    has_word_lists = words.fillers or words.sound_alikes or _may_drop(noise, get_language(language))
    if not noise.text or has_word_lists:
        return None
    return (
        f"text noise has no word lists for the language {language!r}. "
        "Give `fillers`, `sound_alikes` or `negations` under `noise.words`, or remove `text`."
    )


def distort_text(
    text: str, noise: Noise, language: str, protected: Collection[str], create_stream: StreamFactory
) -> DistortedText:
    """`protected` contains the phrases that expectations depend on."""
    if not noise.text:
        return DistortedText(text, [])
    language_rules = get_language(language)
    guard = None if noise.meaning else MeaningGuard(language, protected, noise.words.negations)
    tokens = split_spans(text, language_rules)
    is_protected = guard.mark_protected(tokens) if guard else [False] * len(tokens)
    custom_sound_alikes = {
        fold_text(word, language_rules): others for word, others in noise.words.sound_alikes.items()
    }
    tokens, is_protected = _merge_phrase_tokens(
        tokens, is_protected, custom_sound_alikes.keys(), language_rules
    )
    streams = {kind: create_stream(f"text/{kind}") for kind in _EDIT_PROBABILITIES}

    def sample_option(kind: EditKind, options: list[str]) -> str | None:
        # Always draw both values, so that raising `noise.text` adds edits and changes no existing one.
        random_value, selector = streams[kind].random(), streams[kind].random()
        return (
            options[int(selector * len(options))]
            if options and random_value < noise.text * _EDIT_PROBABILITIES[kind]
            else None
        )

    def filter_safe(options: Collection[str]) -> list[str]:
        return [option for option in options if not (guard and guard.adds_meaning(option))]

    edits: dict[TextSpan, Edit] = {}
    for token, is_token_protected in zip(tokens, is_protected, strict=True):
        original, is_editable = text[token.start : token.end], not (is_token_protected or token.is_fixed)
        alternatives = custom_sound_alikes.get(token.key) or (
            find_phonetic_neighbours(token.key) if language_rules.is_english else ()
        )
        options: dict[EditKind, list[str]] = {
            "digits": _spell_digits(token.digits, language_rules),
            "sound_alike": [_match_case(original, other) for other in filter_safe(alternatives)]
            if is_editable
            else [],
            "drop": [""] if is_editable and _may_drop(noise, language_rules) else [],
        }
        for kind, choices in options.items():
            if (replacement := sample_option(kind, choices)) is not None:
                edits.setdefault(token, Edit(kind=kind, was=original, now=replacement))
    words = [token for token in tokens if not token.is_fixed]
    if words and all(token in edits and edits[token].kind == "drop" for token in words):
        del edits[max(words, key=lambda token: len(token.key))]
    text = _apply_edits(text, tokens, edits)
    if filler := sample_option(
        "filler", filter_safe([*noise.words.fillers, *(_FILLERS if language_rules.is_english else ())])
    ):
        return DistortedText(f"{filler} {text}", [Edit(kind="filler", was="", now=filler), *edits.values()])
    return DistortedText(text, list(edits.values()))


def _may_drop(noise: Noise, language: Language) -> bool:
    """If the language's negations are unknown, any word might be a negation."""
    return language.is_english or noise.meaning or bool(noise.words.negations)


def _merge_phrase_tokens(
    tokens: list[TextSpan], is_protected: list[bool], phrases: Collection[str], language: Language
) -> tuple[list[TextSpan], list[bool]]:
    """Merge the tokens of each user-defined sound-alike that spans several words or Chinese characters."""
    tokens, is_protected = list(tokens), list(is_protected)
    for phrase in sorted(phrases, key=len, reverse=True):
        keys = [token.key for token in split_spans(phrase, language)]
        for index in reversed(range(len(tokens) if len(keys) > 1 else 0)):
            run = slice(index, index + len(keys))
            if [token.key for token in tokens[run]] == keys:
                tokens[run] = [TextSpan(tokens[index].start, tokens[run][-1].end, phrase)]
                is_protected[run] = [any(is_protected[run])]
    return tokens, is_protected


def _spell_digits(digits: str, language: Language) -> list[str]:
    if len(digits) < 2:
        return []
    if language.is_english:
        return [spell_digits(digits)]
    return [" ".join(language.spell_number(int(digit)) or digit for digit in digits)]


def _match_case(original: str, replacement: str) -> str:
    return replacement[0].upper() + replacement[1:] if original[0].isupper() else replacement


def _apply_edits(text: str, tokens: list[TextSpan], edits: dict[TextSpan, Edit]) -> str:
    if not edits:
        return text
    output, separator = "", text[: tokens[0].start]
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        after = text[token.end : following.start if following else None]
        replacement = edits[token].now if token in edits else text[token.start : token.end]
        if replacement:
            output, separator = output + separator + replacement, after
        # Keep the stronger of the punctuation marks on either side of a dropped word.
        elif (
            output
            and not SENTENCE_TERMINATOR.search(separator)
            and (after.strip() or not following or not separator)
        ):
            separator = after
    return (output + separator).strip()
