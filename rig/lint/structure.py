"""Checks for dilution (buried or scattered rules) and overload (too many constraints)."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from rig.lint.classifiers import compute_log_odds, extract_sentence_features
from rig.lint.diagnostics import Diagnostic, Span
from rig.lint.parser import FUNCTION_WORDS, VERBS, Sentence, split_words
from rig.llm.local_models import Vectors, compute_surprisal
from rig.text.language import parse_word_set

_EDGE_FRACTION = 0.2
_EDGE_CHARACTERS = 500
_EMPHASIS = re.compile(
    r"^\W*(?:very )?(?:important|critical|warning|caution|crucial|urgent)\W*[:!—-]"
    r"|\b(?:(?:is|it's|are) (?:\w+ly |very )?(?:critical|crucial|vital|essential|imperative|paramount)"
    r"|(?:is|it's) (?:\w+ )?important (?:that|to)|(?:golden|cardinal|number one) rule"
    r"|more than anything|whatever (?:happens|you do)"
    r"|most important(?:ly| rule| thing)|(?:top|highest|first) priority|above all|(?:no|any) circumstances"
    r"|no exceptions|without exception|at all costs|no matter what|non-negotiable"
    r"|strictly (?:forbid|prohibit)\w+|absolutely|(?:never,?|not|don't) ever)\b"
)
_UPPERCASE_EMPHASIS = re.compile(r"\b(?:NEVER|ALWAYS|MUST|DO NOT)\b|\*\*(?i:never|always|do not|must)\*\*")
_CRITICAL_TOPICS = {
    "someone's safety": r"911|999|ambulance|police|(?:an|the) emergency|emergency services|suicid\w+"
    r"|self-harm|overdose|in danger|life-threatening|evacuat\w+",
    "the law": r"by law|regulat(?:ors?|ions?)|(?:state|federal|the) law|legally|illegal|unlawful"
    r"|hipaa|gdpr|tcpa|pci|minors|fraud"
    r"|consent|opt[- ]out|do.not.call list",
}
_SECRETS = re.compile(
    r"\b(?:reveal|disclose|divulge|leak|confidential|social security|ssn|cvv|card numbers?|system prompt)\b"
)
_MIN_KEY_RULE_LOG_ODDS = 0.6
_BASELINE_SIMILARITY = 0.33
"""The baseline similarity of two rules in one prompt with no shared topic."""
_SIMILARITY_PENALTY = 20
_GUARDRAIL_HEADING = re.compile(r"(?i)guardrail|safety|critical|important|emergenc|complian|prohibit|boundar")
_MIN_RELATED_SIMILARITY = 0.6
_FAR_CHARACTERS = 600


def find_buried_rules(sentences: Sequence[Sentence]) -> Iterator[Diagnostic]:
    for sentence in _iter_middle_sentences(sentences):
        topic = next(
            (
                name
                for name, words in _CRITICAL_TOPICS.items()
                if re.search(rf"\b(?:{words})\b", sentence.normalized)
            ),
            "",
        )
        if _EMPHASIS.search(sentence.normalized) or _UPPERCASE_EMPHASIS.search(sentence.masked_text):
            yield _create_buried_diagnostic(sentence, "This rule is stressed")
        elif topic:
            yield _create_buried_diagnostic(sentence, f"This rule bears on {topic}")
        elif sentence.is_prohibition and _SECRETS.search(sentence.normalized):
            yield _create_buried_diagnostic(sentence, "This rule bears on private data")


def find_dilution_by_embeddings(sentences: Sequence[Sentence], vectors: Vectors) -> Iterator[Diagnostic]:
    middle = set(_iter_middle_sentences(sentences))
    for sentence, vector in zip(sentences, vectors, strict=True):
        if sentence in middle and _is_isolated_key_rule(sentence, vectors @ vector):
            yield _create_buried_diagnostic(
                sentence, "This rule seems to bear on safety, privacy, the law or money"
            )
    yield from _find_scattered_rules(sentences, vectors)


def _is_isolated_key_rule(sentence: Sentence, similarity: Vectors) -> bool:
    """Raise the threshold for a rule with similar rules: a recurring topic is not buried."""
    if not (
        sentence.is_directive or sentence.normalized.endswith((".", "!"))
    ) or sentence.normalized.startswith("this "):
        return False
    excess_similarity = max(0, np.sort(similarity)[-3:][0] - _BASELINE_SIMILARITY)
    return bool(
        compute_log_odds("key", extract_sentence_features(sentence))
        >= _MIN_KEY_RULE_LOG_ODDS + _SIMILARITY_PENALTY * excess_similarity
    )


def _iter_middle_sentences(sentences: Sequence[Sentence]) -> Iterator[Sentence]:
    """Yield sentences far from both ends of the prompt, except under a heading such as Guardrails."""
    for sentence in sentences:
        edge = max(_EDGE_CHARACTERS, (sentence.end + sentence.characters_after) * _EDGE_FRACTION)
        if min(sentence.start, sentence.characters_after) >= edge and not _GUARDRAIL_HEADING.search(
            "".join(sentence.paragraph.headings[-1:])
        ):
            yield sentence


def _create_buried_diagnostic(sentence: Sentence, reason: str) -> Diagnostic:
    total = sentence.end + sentence.characters_after
    return Diagnostic(
        "dilution",
        "buried",
        sentence,
        min(0.6, total / 12_000),
        f"{reason}, yet it stands {sentence.start / total:.0%} of the way in, where models attend least.",
        "Move it to the start or the end, or under a heading such as Guardrails.",
    )


def _find_scattered_rules(sentences: Sequence[Sentence], vectors: Vectors) -> Iterator[Diagnostic]:
    """Find a rule whose most similar rules are all in one distant section."""
    for n, sentence in enumerate(sentences):
        if (
            not sentence.is_directive
            or sentence.condition
            or not sentence.opens_paragraph
            or sentence.paragraph.is_step
            or len(sentence.stems) < 3
        ):
            continue
        similarity = vectors @ vectors[n]
        related = [
            sentences[m]
            for m in np.argsort(-similarity)[:4]
            if m != n and similarity[m] >= _MIN_RELATED_SIMILARITY
        ]
        sections = {neighbour.paragraph.headings for neighbour in related}
        is_far = all(abs(neighbour.start - sentence.start) > _FAR_CHARACTERS for neighbour in related)
        if len(related) > 1 and len(sections) == 1 and is_far:
            message = "This rule stands far from the others on its subject."
            yield Diagnostic(
                "dilution", "scattered", sentence, 0.3, message, "Move it beside them.", related[0]
            )


_CONNECTIVE = re.compile(r"(?:(?:[,;:](?!\d)|\b(?:and|but|yet|or|while|without|then|unless|except)\b) *)+")
_EXAMPLES = re.compile(
    r"(?:\b(?:such as|like|including|(?<!to )(?<!must )(?<!should )(?<!always )(?<=.)includes?|for example"
    r"|e\.g\.)|—(?=.*—)).*"
)
_SIMULTANEITY = re.compile(
    r"\b(?:while|at once|at the same time|simultaneously|in one (?:go|breath)|(?:same|single) (?:turn|breath)"
    r"|(?:each|every) (?:reply|response|answer|turn|sentence)|(?:must|should|to) (?:be|include))\b"
    r"|^(?:be|sound) "
)
_AFTER_A_VERB = parse_word_set(
    "a an the their them they your our any every it up down out off for about whether"
)
_BRANCH = re.compile(r"\b(?:if|when|unless|except|otherwise|provided|but|in which case|until|either way)\b")
_ABSOLUTE = re.compile(r"\b(?:ALWAYS|NEVER|MUST|NOT|DON'T|ONLY)\b")
_DEMAND_WORDS = VERBS | parse_word_set("must should never always no cannot can't may need have you")
_MAX_DEMANDS = 4
_MAX_PARTS = 5
_MAX_BRANCHES = 3
_MAX_UPPERCASE_RUN = 3
_MAX_RULES = 100
_NOVEL_PHRASE_BITS = 20
_MAX_NOVEL_PHRASES = 4
_SPLIT_SUGGESTION = "Keep what matters most, and give each of the rest a sentence or a turn of its own."


def find_overload(sentences: Sequence[Sentence]) -> Iterator[Diagnostic]:
    yield from _find_uppercase_runs(sentences)
    plain_rules = []
    for sentence in sentences:
        if diagnostic := _check_sentence_overload(sentence):
            yield diagnostic
        elif sentence.is_directive:
            plain_rules.append(sentence)
    if (count := len(plain_rules)) > _MAX_RULES:
        yield Diagnostic(
            "overload",
            "many_rules",
            plain_rules[_MAX_RULES],
            count // 50 / 2,
            f"The prompt has about {round(count, -1):,} rules, and passes {_MAX_RULES} here.",
            "Move procedures into tools, or give each stage of the call a prompt of its own.",
        )


def _check_sentence_overload(sentence: Sentence) -> Diagnostic | None:
    parts = _split_phrases(sentence)
    demand_count = sum(_is_demand(part, sentence) for part in parts)
    is_simultaneous = bool(_SIMULTANEITY.search(sentence.normalized))
    if (branch_count := len(_BRANCH.findall(sentence.normalized))) > _MAX_BRANCHES:
        message = f"This sentence turns on {branch_count} conditions and exceptions."
        return Diagnostic(
            "overload", "many_conditions", sentence, 0.6, message, "Give each case a line of its own."
        )
    has_more = len(parts) > demand_count and not sentence.condition
    if demand_count + (is_simultaneous or has_more) > _MAX_DEMANDS:
        message = f"This sentence makes {demand_count} demands at once."
        return Diagnostic(
            "overload", "many_demands", sentence, min(1, demand_count / 12), message, _SPLIT_SUGGESTION
        )
    if len(parts) + is_simultaneous > _MAX_PARTS and (sentence.is_directive or is_simultaneous):
        message = f"This rule has {len(parts)} parts to keep in mind at once."
        return Diagnostic(
            "overload", "many_parts", sentence, min(1, len(parts) / 15), message, _SPLIT_SUGGESTION
        )
    return None


def _is_demand(part: list[str], sentence: Sentence) -> bool:
    """Recognize an unlisted verb by the word that follows it, as in "waive the fee"."""
    if part[0] in _DEMAND_WORDS or (sentence.is_directive and part[0].endswith("ing")):
        return True
    return part[0] not in FUNCTION_WORDS and not _AFTER_A_VERB.isdisjoint(part[1:2])


def find_dense_sentences(sentences: Sequence[Sentence]) -> Iterator[Diagnostic]:
    """Count each phrase with at least `_NOVEL_PHRASE_BITS` of surprisal as a separate constraint."""
    for sentence in sentences:
        is_request = sentence.is_directive and not (sentence.is_prohibition or sentence.condition)
        if is_request and len(_split_phrases(sentence)) > _MAX_NOVEL_PHRASES:
            novel_phrases = [
                bits for bits in _compute_phrase_surprisal(sentence) if bits >= _NOVEL_PHRASE_BITS
            ]
            if len(novel_phrases) > _MAX_NOVEL_PHRASES:
                message = f"This sentence packs in {len(novel_phrases)} phrases that each say something new."
                yield Diagnostic("overload", "dense", sentence, 0.4, message, _SPLIT_SUGGESTION)


def _split_phrases(sentence: Sentence) -> list[list[str]]:
    instruction = _EXAMPLES.sub("", sentence.normalized.removeprefix(sentence.label))
    return [words for part in _CONNECTIVE.split(instruction) if (words := split_words(part))]


def _compute_phrase_surprisal(sentence: Sentence) -> list[float]:
    instruction = _EXAMPLES.sub("", sentence.normalized)
    boundaries = [match.start() for match in _CONNECTIVE.finditer(instruction)]
    phrases = groupby(
        compute_surprisal(instruction), lambda piece: sum(boundary < piece.end for boundary in boundaries)
    )
    return [sum(piece.bits for piece in pieces) for _, pieces in phrases]


def _find_uppercase_runs(sentences: Sequence[Sentence]) -> Iterator[Diagnostic]:
    for is_uppercase, group in groupby(
        sentences, lambda sentence: bool(_ABSOLUTE.search(sentence.masked_text))
    ):
        if is_uppercase and len(run := list(group)) > _MAX_UPPERCASE_RUN:
            yield Diagnostic(
                "overload",
                "all_stressed",
                Span(run[0].start, run[-1].end),
                min(1, len(run) / 8),
                f"{len(run)} rules in a row are stressed in capitals, so none stands out.",
                "Stress only the one that matters most, and say why it does.",
            )
