"""Checks for ambiguous wording, unspeakable output, unknown tools and missing voice-specific rules."""

import re
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from rig.lint.classifiers import compute_log_odds, extract_sentence_features
from rig.lint.diagnostics import Diagnostic
from rig.lint.parser import FUNCTION_WORDS, Sentence, is_negated
from rig.llm.local_models import compute_surprisal
from rig.record.judgement import MissingRule


class _VaguenessRule(NamedTuple):
    kind: str
    fault: str
    suggestion: str
    pattern: str


_VAGUENESS_RULES = (
    _VaguenessRule(
        "open_condition",
        "leaves it to the agent to decide when",
        "Name the cases in which it applies.",
        r"(?:as|if|when|whenever|where|wherever|what's|whatever is|what is) (?:\w+ly |it's |it is "
        r"|deemed )?(?:needed|necessary|appropriate|possible|warranted|suitable|practical|feasible|useful"
        r"|helpful|required(?! \w))|(?:if|when|where|whenever|whatever) (?:it|that) (?:makes sense|fits"
        r"|helps|matters|takes)|if need be|calls for it|(?:certain|some|special|most|rare"
        r"|extreme) (?:cases|situations|circumstances)|case.by.case|depending on the (?:situation|context"
        r"|vibe|mood|circumstances)|(?:seems?|feels?|looks?|sounds?) (?:off|right|wrong|odd|fishy|best"
        r"|important|serious|suspicious)|(?:if|when) things (?:get|go|are)",
    ),
    _VaguenessRule(
        "no_standard",
        "does not say what would count",
        "Say what the agent should do or say.",
        r"appropriately|properly|accordingly|suitably|adequately|sensibly|reasonabl[ey]|within reason"
        r"|somehow|(?:your|best|good|own) (?:judge?ment|discretion|instincts?|gut)|common sense|see fit"
        r"|by ear|read the room|(?:do|try) your best|the right (?:thing|way|amount|balance|tone|moment)"
        r"|extra mile|above and beyond|(?:usual|normal|standard|proper|appropriate) (?:rules|procedures?"
        r"|process|way|steps|protocols?|actions?)|special (?:treatment|care|attention)|best practices"
        r"|be (?:careful|flexible|smart|sensible|cautious)|with (?:\w+ )?(?:care|caution)|stuff",
    ),
    _VaguenessRule(
        "no_amount",
        "gives no amount",
        "Give a number or a limit.",
        r"too (?:long|much|many|often|\w+y|\w+ve|\w+al|fast|slow|hard)"
        r"|(?:fairly|somewhat|relatively|overly) \w+|a (?:bit|little|while)|soon(?! as)|timely|shortly"
        r"|occasionally|sometimes|periodically|regularly|sparingly|every so often|now and (?:then|again)"
        r"|from time to time|once in a while|(?<!specific )enough|excessive(?:ly)?|overdo|overboard"
        r"|lengthy|(?:big|large|small|older|high-value|major|minor|unusual|difficult|complex) (?:orders"
        r"|accounts|amounts|requests|tickets|issues|groups|parties|refunds|purchases|questions|changes)",
    ),
    _VaguenessRule(
        "hedge",
        "leaves open whether this is a rule",
        "Say that it must be done, or when it need not be.",
        r"perhaps|maybe|probably|possibly|ideally|preferably|generally"
        r"|(?<!never )(?<!not )(?<!n't )try (?:not )?to|feel free"
        r"|(?:might|may|could) (?:want|wish|consider)|^consider|it (?:might|may|would) be (?:good|nice"
        r"|worth|best)",
    ),
    _VaguenessRule(
        "open_list",
        "leaves the rest of the list to a guess",
        "Finish the list.",
        r"etc|and so (?:on|forth)|and the like|and whatnot|or (?:something|whatever)|things like that",
    ),
)
_PATTERNS = [re.compile(rf"\b(?:{rule.pattern})\b") for rule in _VAGUENESS_RULES]
_SPECIFIC_DETAIL = re.compile(
    r"\d|◦|\b(?:e\.g|such as|for example|based on|according to|below|above(?! and))\b|\("
)
_NUMBER_WORD = re.compile(r"\b(?:two|three|four|five|six|ten)\b")
_RELATIVE = re.compile(
    r"(?<!most )(?!(?<=the )\w+ \w*[^s\W]\b)"  # "the relevant record" is a definite reference
    r"(?!good (?:time|day|morning|bye)|special (?:char|occasion|request)|right (?:away|now)"
    r"|(?<=one )thing|(?<=is )right)"
    r"\b(?:relevant|urgent|tricky|appropriate|suitable|proper|important|sensitive|significant|better|good|nice|things?|some"
    r"|big|large|extra|special|usual|unusual|certain|various|several|right|quickly|flexible|adjust)\b"
)
_SPECIFIC_TOKEN_BITS = 17
_SHORT_WORDS = 12
_LONG_WORDS = 18
_MAX_VAGUE_WORDS = 15
_CONVENTIONAL_WORDING = re.compile(r"^(?:be|sound) \w+(?:,| and)|\banything (?:else|more)\b")
"""Conventional wording that is not reported: a list of tone adjectives, or the closing question."""
_MIN_VAGUE_LOG_ODDS = 1.1
_MIN_VAGUE_LOG_ODDS_MID_PARAGRAPH = 2.5
"""The threshold inside a paragraph, where later sentences often clarify the first."""


def find_vague_phrases(sentences: Sequence[Sentence]) -> Iterator[Diagnostic]:
    for sentence in sentences:
        for vagueness, pattern in zip(_VAGUENESS_RULES, _PATTERNS, strict=True):
            if (match := pattern.search(sentence.normalized)) and not _is_qualified(
                sentence, vagueness.kind, match.start()
            ):
                message = f'"{match[0]}" {vagueness.fault}.'
                yield Diagnostic("ambiguity", vagueness.kind, sentence, 0.35, message, vagueness.suggestion)
                break


def find_unspecific_rules(sentences: Sequence[Sentence]) -> Iterator[Diagnostic]:
    """Report a word such as "relevant" only if no other token reaches `_SPECIFIC_TOKEN_BITS` of surprisal."""
    for sentence in sentences:
        match = _RELATIVE.search(sentence.normalized)
        is_short = 3 < len(sentence.words) <= _SHORT_WORDS
        if (
            match
            and is_short
            and sentence.is_directive
            and not (sentence.label or _SPECIFIC_DETAIL.search(sentence.masked_text))
        ):
            token_bits = (
                piece.bits
                for piece in compute_surprisal(sentence.text)[1:]
                if sentence.text[piece.start : piece.end].strip() not in (*FUNCTION_WORDS, match[0])
            )
            if max(token_bits, default=0) < _SPECIFIC_TOKEN_BITS:
                message = f'Nothing else in this rule is specific enough to say what "{match[0]}" means.'
                yield Diagnostic(
                    "ambiguity", "unspecific", sentence, 0.25, message, "Name it, or give an example."
                )


def find_vague_rules(sentences: Sequence[Sentence]) -> Iterator[Diagnostic]:
    for sentence in filter(_may_be_vague, sentences):
        ends_paragraph = sentence.end == sentence.paragraph.end and sentence.normalized.endswith((".", "!"))
        threshold = _MIN_VAGUE_LOG_ODDS if ends_paragraph else _MIN_VAGUE_LOG_ODDS_MID_PARAGRAPH
        if compute_log_odds("vague", extract_sentence_features(sentence)) >= threshold:
            message = "Two readers could follow this rule in different ways."
            suggestion = "Say what to do, when, and how much."
            yield Diagnostic("ambiguity", "vague", sentence, 0.2, message, suggestion)


def _may_be_vague(sentence: Sentence) -> bool:
    """Whether this is a short, complete sentence with no number or example."""
    is_statement = sentence.normalized.endswith((".", "!")) and not sentence.paragraph.lead_in
    is_complete = is_statement or (sentence.is_directive and not sentence.normalized.endswith(":"))
    is_specific = (
        sentence.label
        or _SPECIFIC_DETAIL.search(sentence.masked_text)
        or _NUMBER_WORD.search(sentence.normalized)
    )
    is_short = 3 <= len(sentence.words) <= _MAX_VAGUE_WORDS
    return (
        is_short
        and is_complete
        and not (
            is_specific or sentence.text[0].islower() or _CONVENTIONAL_WORDING.search(sentence.normalized)
        )
    )


def _is_qualified(sentence: Sentence, kind: str, offset: int) -> bool:
    """Whether a number, an example or a long sentence qualifies the match, or it describes the caller."""
    if len(sentence.words) > _LONG_WORDS:
        return True
    if kind == "hedge":
        return bool(
            re.search(r"\b(?:callers?|users?|they|customers?) (?:\w+ )?$", sentence.normalized[:offset])
        )
    has_number = kind == "no_amount" and _NUMBER_WORD.search(sentence.normalized)
    return kind != "open_list" and bool(has_number or _SPECIFIC_DETAIL.search(sentence.masked_text))


_OUTPUT_VERB = (
    r"\b(?:use|using|format\w*|respond|reply|answer|present|include|add|provide|give|share|show|display"
    r"|put|write|output|return|list|read|end|sprinkle|(?:should|must) (?:be|have|contain))\b"
)
_UNSPEAKABLE = {
    "Markdown": (
        r"markdown|in (?:bold|italics?)|bold (?:text|type)|headings|code blocks?|asterisks",
        "plain sentences",
    ),
    "a list or a table": (
        r"bullet(?:s|ed| points?| lists?)|numbered (?:lists?|steps)|(?:as|in) a (?:table|list)\b(?! for| of)",
        "two or three items in a sentence",
    ),
    "emoji": (r"emojis?|emoticons?", "the feeling to be put in words"),
    "a web address": (
        r"urls?|(?:hyper)?links? to|(?:a|the) link|https?://\S+",
        "it to be sent by text message",
    ),
}
_UNSPEAKABLE_PATTERNS = {
    what: re.compile(rf"{_OUTPUT_VERB}[^;]{{0,80}}?\b(?:{words})\b")
    for what, (words, _) in _UNSPEAKABLE.items()
}
_NON_SPEECH_CHANNEL = re.compile(
    r"\b(?:sms|text message|by text|texted|e-?mail|send|tool|on.screen|instead of|rather than|spell|dot"
    r"|omit\w*)\b"
)

_NAME = r"[A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)+|[a-z]+(?:[A-Z][a-z0-9]+)+"
_TOOL = re.compile(
    rf"\b(?i:call|calling|invoke|run|trigger|tool|function):? (?:the )?[\"']?({_NAME})\b"
    rf"|\b({_NAME})[\"']? (?:tool|function)\b|\b({_NAME})\("
)
_TOOL_USE = re.compile(rf"\b(?i:use|using) ({_NAME}) (?:to|for|when|if|before|after)\b")
_LISTED_TOOL = re.compile(rf"({_NAME})\b")

_REQUIRED_RULES = (
    (
        "mishearing",
        r"mishear|misheard|unclear|garbled|transcri|inaudible|unintelligible|to repeat|say (?:it|that) again"
        r"|(?:not|n't|cannot) (?:\w+ )?(?:understand|hear|catch|make out)|misunderst|clarif",
        "the agent cannot make out the caller",
        "If you did not understand, ask the caller to say it again.",
    ),
    (
        "silence",
        r"silen(?:t|ce)|still there|no (?:response|answer|reply)|unresponsive|goes quiet|says nothing"
        r"|(?:not|n't) (?:respond|answer|reply|speak\b(?! \w))|stops (?:responding|talking)",
        "the caller says nothing",
        "If the caller is silent, ask once whether they are still there.",
    ),
    (
        "hand_off",
        r"transfer|escalat|hand[- ]?(?:off|over)|live agent|(?:to|for|with) a (?:human|person|manager"
        r"|supervisor)|take a message|connect (?:them|the \w+)|put (?:them|the \w+) through",
        "the caller needs a person",
        "If the caller asks for a person, transfer the call or take a message.",
    ),
)


def find_unspeakable_output(sentences: Sequence[Sentence]) -> Iterator[Diagnostic]:
    for sentence in sentences:
        if (
            not sentence.is_directive
            or sentence.is_prohibition
            or _NON_SPEECH_CHANNEL.search(sentence.normalized)
        ):
            continue
        for output_kind, pattern in _UNSPEAKABLE_PATTERNS.items():
            if (match := pattern.search(sentence.normalized)) and not is_negated(match[0].replace(",", "")):
                message = f"This asks for {output_kind}, which will be read aloud."
                suggestion = f"Ask for {_UNSPEAKABLE[output_kind][1]}."
                yield Diagnostic("conflict", "unspeakable", sentence, 0.6, message, suggestion)
                break


def find_unknown_tools(sentences: Sequence[Sentence], tools: Collection[str]) -> Iterator[Diagnostic]:
    for sentence in sentences:
        if unknown := [name for name in extract_tool_names(sentence) if name not in tools]:
            close_matches = get_close_matches(unknown[0], tools, n=1)
            yield Diagnostic(
                "conflict",
                "unknown_tool",
                sentence,
                0.8,
                f"The suite has no tool named {' or '.join(unknown)}.",
                f"Did you mean {close_matches[0]}?"
                if close_matches
                else "Add it under `stubs.tools`, or take it out of the prompt.",
            )


def extract_tool_names(sentence: Sentence) -> list[str]:
    matches = [*_TOOL.finditer(sentence.text), *_TOOL_USE.finditer(sentence.text)]
    context = " ".join((*sentence.paragraph.headings[-1:], sentence.paragraph.lead_in))
    if (
        re.search(r"(?i)tools|functions", context)
        and sentence.opens_paragraph
        and (first := _LISTED_TOOL.match(sentence.text))
    ):
        matches.append(first)
    return list(dict.fromkeys(match[match.lastindex or 0] for match in matches))


def find_missing_rules(sentences: Sequence[Sentence]) -> list[MissingRule]:
    prompt_text = " ".join(sentence.text for sentence in sentences).lower()
    return [
        MissingRule(
            kind=kind, message=f"No rule says what to do when {case}.", suggestion=f'Add one: "{rule}"'
        )
        for kind, pattern, case, rule in _REQUIRED_RULES
        if not re.search(pattern, prompt_text)
    ]
