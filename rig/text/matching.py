"""Matches phrases and regular expressions against transcripts.

Phrase matching ignores differences in written form ("$12.50", "twelve dollars fifty") and homophones. Users'
regular expressions run on RE2, which guarantees linear time.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from rig.errors import BadInput
from rig.text.language import WORD, Language, fold_text, get_language, normalize_unicode
from rig.text.lexicon import CONTRACTIONS, CURRENCIES, MONTH_NAMES, SIGNS, SPELLINGS
from rig.text.normalizer import interpret_tokens, normalize_tokens
from rig.text.numbers import DIGIT_NAMES, DIGIT_WORDS, NUMBER_WORDS
from rig.text.tokenizer import Gap, Token, tokenize
from rig.text.variants import get_variants
from rig.text.verbalizer import verbalize_text

_WORD_OR_DIGITS = re.compile(rf"(?:{WORD})+|\d+")
_DOTTED_MERIDIEM = re.compile(r"\b([ap])\. ?m\b")
_NOT_LETTERS = re.compile(r"\W+")
# Words that can match without their letters being in the text: "doctor" in "Dr.", "at" in an address.
_IMPLIED_WORDS = " ".join(
    (
        *(word for words in (*SPELLINGS.values(), *CONTRACTIONS.values()) for word in words),
        *(word for names in CURRENCIES.values() for forms in names for word in forms),
        *(f"{word}s {word[:-1]}ies" for word in NUMBER_WORDS),
        *SIGNS.values(),
        *MONTH_NAMES,
        "the of to dot underscore dash plus number half quarters oclock am pm",
    )
)

_SEPARATOR_SIGNS = {
    **dict.fromkeys(("dash", "hyphen", "minus", "guion", "guión", "tiret", "bindestrich", "trattino"), "-"),
    **dict.fromkeys(("slash", "forward slash", "stroke", "barra", "schrägstrich"), "/"),
    **dict.fromkeys(("dot", "period", "full stop"), "."),
    **dict.fromkeys(("underscore", "unterstrich"), "_"),
    "colon": ":",
}
_SPOKEN_SEPARATOR = re.compile(
    rf"\b(?P<before>\w++)[ ,.-]++(?P<name>{'|'.join(_SEPARATOR_SIGNS)})[ ,-]++(?=(?P<after>\w+))",
    re.IGNORECASE,
)
_CODE_PART = re.compile(r"[^\W\d]|[A-Z]+|\w*\d\w*")

_Edge = tuple[int, int, str]  # start node, end node, interpretation key


@dataclass(frozen=True, slots=True)
class _Lattice:
    """Token n spans nodes 2n to 2n + 2. The odd node follows the token's `optional_prefix`."""

    spans: dict[str, list[tuple[int, int]]]
    last_node: int
    invalid_starts: frozenset[int]
    invalid_ends: frozenset[int]


def contains_phrase(transcript: str, phrase: str, language: str) -> bool:
    """Whether `transcript` contains `phrase` as complete words. A phrase without words never matches."""
    parsed_language = get_language(language)
    if _matches_lattice(transcript, phrase, parsed_language):
        return True
    written = _write_separators(transcript, phrase), _write_separators(phrase, transcript)
    return written != (transcript, phrase) and _matches_lattice(*written, parsed_language)


def _write_separators(text: str, other_text: str) -> str:
    """Replace each separator's name in a code, or in an address that `other_text` writes with that sign."""

    def replace_name(match: re.Match[str]) -> str:
        sign, neighbours = _SEPARATOR_SIGNS.get(match["name"].lower(), "-"), (match["before"], match["after"])
        is_code = all(_CODE_PART.fullmatch(word) or word.lower() in NUMBER_WORDS for word in neighbours)
        if not (is_code or re.search(rf"\w{re.escape(sign)}\w", other_text)):
            return match[0]
        # Without the spaces, "twenty dash one" would be read as 21.
        is_number_pair = sign == "-" and all(word.lower() in NUMBER_WORDS for word in neighbours)
        return match["before"] + (" - " if is_number_pair else sign)

    return _SPOKEN_SEPARATOR.sub(replace_name, text)


def _matches_lattice(transcript: str, phrase: str, parsed_language: Language) -> bool:
    edges, last_node, required_substring = _compile_phrase(phrase, parsed_language)
    if required_substring not in _extract_letters(
        transcript, parsed_language
    ):  # a prefilter, which skips the parse for most transcripts
        return False
    lattice = _build_lattice(transcript, parsed_language, is_phrase=False)
    reached: dict[int, set[int]] = {}  # phrase node -> the transcript nodes that align with it
    for start, end, key in edges:
        spans = lattice.spans.get(key)
        if spans is None or (start and start not in reached):
            continue
        if start:
            ends = {target for source, target in spans if source in reached[start]}
        else:
            ends = {target for source, target in spans if source not in lattice.invalid_starts}
        reached.setdefault(end, set()).update(ends)
    return last_node in reached and not reached[last_node] <= lattice.invalid_ends


@lru_cache(maxsize=8192)
def to_spoken_form(text: str, language: str) -> str:
    """Return lower-case words with numbers spelt out. Only apostrophes inside words remain: "we'll"."""
    words = normalize_unicode(verbalize_text(text, get_language(language))).lower()
    return " ".join(_WORD_OR_DIGITS.findall(_DOTTED_MERIDIEM.sub(r"\1m", words)))


@lru_cache(maxsize=4096)
def _compile_phrase(phrase: str, language: Language) -> tuple[list[_Edge], int, str]:
    """Return the phrase's sorted edges, its last node, and a substring that every match contains."""
    lattice = _build_lattice(phrase, language, is_phrase=True)
    edges = sorted((*span, key) for key, spans in lattice.spans.items() for span in spans)
    keys_by_token: dict[int, list[str]] = defaultdict(list)
    for start, end, key in edges:
        for token in range(start // 2, end // 2):
            keys_by_token[token].append(key)
    literal = [
        word
        for keys in keys_by_token.values()
        if (word := min(keys, key=len)).isalpha()
        and word not in _IMPLIED_WORDS
        and all(word in key for key in keys)
    ]
    return edges, lattice.last_node, max(literal, key=len, default="")


@lru_cache(maxsize=8192)
def _extract_letters(text: str, language: Language) -> str:
    return _NOT_LETTERS.sub("", fold_text(text, language))


@lru_cache(maxsize=2048)
def _build_lattice(text: str, language: Language, *, is_phrase: bool) -> _Lattice:
    tokens = normalize_tokens(tokenize(text, language), language)
    spans: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for start, end, key in interpret_tokens(tokens, language, is_phrase=is_phrase):
        spans[key].append((2 * start, 2 * end))
        if prefix := tokens[start].optional_prefix:
            spans[prefix].append((2 * start, 2 * start + 1))
            spans[key].append((2 * start + 1, 2 * end))
    inner_gaps = {2 * index: token.gap for index, token in enumerate(tokens) if token.gap <= Gap.CONTRACTION}
    for index, (previous, token) in enumerate(pairwise(tokens), start=1):
        if _continues_spelling(previous, token, language):
            inner_gaps[2 * index] = Gap.CODE
    invalid_starts = frozenset(node for node, gap in inner_gaps.items() if gap is Gap.CODE)
    return _Lattice(spans, 2 * len(tokens), invalid_starts, frozenset(inner_gaps))


def _continues_spelling(previous: Token, token: Token, language: Language) -> bool:
    """Spelled letters form one word, so "B B zero" does not contain "B0". "a" and "I" can be words."""
    letters = {previous.text, token.text}
    if not all(len(letter) == 1 and letter.isalpha() for letter in letters):
        return False
    return token.gap is Gap.HYPHEN or (
        token.gap is Gap.SPACE and language.is_english and not letters & {"a", "i"}
    )


_HOMOPHONE_GROUPS = (
    "two to too, four for, one won, eight ate, your you're, their there they're, its it's, whose who's, "
    "here hear, right write, no know, by buy bye, wait weight, week weak, hour our, new knew, would wood, "
    "meet meat, mail male, sale sail, piece peace, whole hole, hi high, see sea, sent cent, fare fair, "
    "due dew, weather whether, suite sweet, steak stake, plain plane, pair pear, check cheque, made maid"
)
_HOMOPHONES = {word: group.split() for group in _HOMOPHONE_GROUPS.split(", ") for word in group.split()}
DIGIT_HOMOPHONES = {
    word: digit
    for name, digit in DIGIT_WORDS.items()
    for word in _HOMOPHONES.get(name, [name])
    if word not in DIGIT_NAMES
}
"""The digit for each word, other than its name, that a recognizer writes for it."""


@lru_cache(maxsize=8192)
def contains_phrase_or_homophone(transcript: str, phrase: str, language: str) -> bool:
    """Like `contains_phrase`, but "to cheeseburgers" also matches "two cheeseburgers"."""
    if contains_phrase(transcript, phrase, language):
        return True
    words = to_spoken_form(phrase, language).split()
    # A lone "two" would be found in nearly every sentence.
    if len(words) < 2 or language[:2].lower() != "en" or not _HOMOPHONES.keys() & words:
        return False
    return contains_phrase(
        _replace_homophones(to_spoken_form(transcript, language).split(), words), phrase, language
    )


def _replace_homophones(transcript_words: list[str], phrase_words: list[str]) -> str:
    """Return the transcript with a homophonous run replaced by `phrase_words`, or "" if there is none."""
    for start in range(len(transcript_words) - len(phrase_words) + 1):
        window = transcript_words[start : start + len(phrase_words)]
        pairs = zip(window, phrase_words, strict=True)
        if window != phrase_words and all(word in _HOMOPHONES.get(other, (other,)) for word, other in pairs):
            return " ".join(
                [*transcript_words[:start], *phrase_words, *transcript_words[start + len(phrase_words) :]]
            )
    return ""


_FIXES = (
    (
        r"\(\?<?[=!]",
        "RE2 has no lookahead or lookbehind: use two expectations, such as matches and never_matches.",
    ),
    (r"\\[1-9]|\(\?P=", "RE2 has no backreferences: write the repeated text out."),
    (r"\\Z", "Write $ for the end of the text."),
    (r"\{\d*,?\d{4,}", "A count in braces can be at most 1000: use + or * instead."),
)
_SYNTAX = re.compile(r"\\.|\[[^]]*]|\{[^}]*}|\(\?[^:>)]*[:>)]|[()|?*+^$.]")
_GENERAL_FIX = (
    r"Put a backslash before a sign that is meant literally, as in \( or \$, or use says for a phrase."
)


def validate_pattern(pattern: str) -> None:
    """Raise BadInput unless `pattern` is valid RE2."""
    _compile_pattern(pattern)


@lru_cache(maxsize=8192)
def search_pattern(pattern: str, transcript: str, language: str) -> str | None:
    """Return the first case-insensitive match in the written form, or else in the spoken form."""
    compiled = _compile_pattern(pattern)
    # RE2 works in UTF-8, which has no lone surrogates.
    normalized = normalize_unicode(transcript).encode(errors="replace").decode()
    match = compiled.search(normalized) or compiled.search(to_spoken_form(transcript, language))
    return str(match.group()) if match else None


def extract_literals(pattern: str) -> list[str]:
    """Return the runs of literal words in `pattern`."""
    runs = _SYNTAX.split(re.sub(r"\\s[+*]?", " ", pattern))
    return [words for run in runs if len(words := run.strip(" ,:-")) > 1 and words[0].isalnum()]


@lru_cache(maxsize=1024)
def _compile_pattern(pattern: str) -> Any:
    import re2

    if not pattern:
        raise BadInput("the regular expression is empty, so it matches anything. Write the text to look for.")
    if "\b" in pattern:
        raise BadInput(
            f"the regular expression {pattern!r:.80} contains a backspace, which is what \\b means in "
            "double quotes. Use single quotes."
        )
    options = re2.Options()
    options.case_sensitive = False
    options.log_errors = False
    options.never_capture = True
    try:
        return re2.compile(_normalize_pattern(pattern), options)
    except (re2.error, UnicodeError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        fix = next((fix for symptom, fix in _FIXES if re.search(symptom, pattern)), _GENERAL_FIX)
        raise BadInput(f"'{pattern}' is not a valid regular expression: {cause}. {fix}") from None


def _normalize_pattern(pattern: str) -> str:
    """Normalize `pattern` like a transcript, escaping what would become an operator ("…" to "...")."""

    def escape_literal(match: re.Match[str]) -> str:
        return re.sub(r"[\\.^$*+?()\[\]{}|-]", r"\\\g<0>", normalize_unicode(match[0]))

    return re.sub(r"[A-Za-z]?[^\x00-\x7f]+", escape_literal, pattern)


class PhraseQuery(NamedTuple):
    text: str
    kind: Literal["phrase", "pattern"] = "phrase"
    is_expected: bool = True
    """False for a prohibited phrase."""

    def __str__(self) -> str:
        return repr(self.text) if self.kind == "phrase" else f"/{self.text}/"

    def get_variants(self, transcript: str, language: str) -> tuple[str, ...]:
        """Return the forms of `transcript` to search. Only a prohibited phrase is matched loosely."""
        return (transcript,) if self.is_expected else get_variants(transcript, self.text, language)

    def matches(self, transcript: str, language: str) -> bool:
        if self.kind == "phrase":
            return any(
                contains_phrase_or_homophone(text, self.text, language)
                for text in self.get_variants(transcript, language)
            )
        return search_pattern(self.text, transcript, language) is not None
