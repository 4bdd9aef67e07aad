"""Phrase and pattern checks, by a reply's phrase verification if it has one, or else by its transcript."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rig.judge.base import CheckResult, CheckScope
from rig.record import Turn
from rig.record.call import NEEDS_REVIEW, AudioSegment, PhraseReview
from rig.record.turn import PhraseVerification, VerificationOutcome, group_turns_by_step, join_transcripts
from rig.text.matching import PhraseQuery
from rig.text.tokenizer import UNAMBIGUOUS_SENTENCE_BOUNDARY
from rig.text.variants import split_marked_up_sentences


def check_says_any(scope: CheckScope, phrases: list[str]) -> CheckResult:
    alternatives = " or ".join(map(repr, phrases))
    return _check_present(
        scope,
        [PhraseQuery(phrase) for phrase in phrases],
        f"said {alternatives}",
        f"did not say {alternatives}",
    )


def check_says(scope: CheckScope, phrase: str) -> CheckResult:
    return check_says_any(scope, [phrase])


def check_says_all(scope: CheckScope, phrases: list[str]) -> CheckResult:
    results = {phrase: check_says(scope, phrase) for phrase in phrases}
    if missing := [phrase for phrase, result in results.items() if result.outcome == "fail"]:
        return check_says_any(scope, missing)
    if unchecked := [result for result in results.values() if result.outcome != "pass"]:
        return max(unchecked, key=lambda result: bool(result.error))
    return CheckResult("pass", f"the agent said {' and '.join(map(repr, phrases))}")


def check_never_says(scope: CheckScope, phrase: str) -> CheckResult:
    return _check_absent(
        scope, PhraseQuery(phrase, is_expected=False), f"said {phrase!r}", f"did not say {phrase!r}"
    )


def check_matches(scope: CheckScope, pattern: str) -> CheckResult:
    return _check_present(
        scope, [PhraseQuery(pattern, "pattern")], f"matched /{pattern}/", f"did not match /{pattern}/"
    )


def check_never_matches(scope: CheckScope, pattern: str) -> CheckResult:
    query = PhraseQuery(pattern, "pattern", is_expected=False)
    return _check_absent(scope, query, f"matched /{pattern}/", f"did not match /{pattern}/")


@dataclass(frozen=True)
class _ReplyMatch:
    """Whether one reply contains one phrase."""

    outcome: VerificationOutcome
    query: PhraseQuery
    turn: Turn
    text: str
    verification: PhraseVerification | None
    end_ms: int | None

    def describe_override(self, language: str) -> str:
        """Return a note for the message if phrase verification contradicts the transcript."""
        language = self.turn.language or language
        if self.verification and self.query.matches(self.text, language) != (self.outcome == "said"):
            return " (by a second hearing, which overrules the transcript)"
        return ""

    def crosses_sentences(self, language: str) -> bool:
        """True for "guaranteed refund" in "Delivery is not guaranteed. Refund requests go to the store"."""
        query = self.query
        if query.kind != "phrase" or UNAMBIGUOUS_SENTENCE_BOUNDARY.search(query.text):
            return False
        sentences = split_marked_up_sentences(self.text)
        return query.matches(self.text, language) and not any(
            query.matches(sentence, language) for sentence in sentences
        )


def _match_replies(scope: CheckScope, queries: list[PhraseQuery]) -> Iterator[_ReplyMatch]:
    call = scope.call
    for turns in group_turns_by_step(scope.turns):
        first, text = turns[0], join_transcripts(turns)
        span = first.start_ms, turns[-1].end_ms
        verifications = {
            PhraseQuery(record.phrase, record.kind, record.wanted): record
            for record in call.hearings
            if (record.start_ms, record.end_ms) == span
        }
        for query in queries:
            if verification := verifications.get(query):
                yield _ReplyMatch(verification.outcome, query, first, text, verification, span[1])
            elif text and query.matches(text, first.language or call.language):
                yield _ReplyMatch("said", query, first, text, None, span[1])


def _find_first_matches(
    scope: CheckScope, queries: list[PhraseQuery]
) -> dict[VerificationOutcome, _ReplyMatch]:
    matches_by_outcome: dict[VerificationOutcome, _ReplyMatch] = {}
    for match in _match_replies(scope, queries):
        if match.outcome == "not_said" and not match.describe_override(scope.call.language):
            continue
        matches_by_outcome.setdefault(match.outcome, match)
        if match.outcome == "said":
            break
    return matches_by_outcome


def _get_inconclusive_result(
    scope: CheckScope, matches_by_outcome: dict[VerificationOutcome, _ReplyMatch]
) -> CheckResult | None:
    match = matches_by_outcome.get("error") or matches_by_outcome.get("in_doubt")
    if not (match and (verification := match.verification)):
        return scope.report_missing_transcript() if scope.lacks_transcript else None
    if verification.outcome == "error":
        reason = f"the second hearing of {match.query} broke: {verification.problem}"
        return CheckResult("not_checked", reason, match.turn, match.text, error="rig_error")
    hypotheses = " or ".join(map(repr, verification.readings))
    reason = f"it is in doubt whether the agent said {match.query}: it sounds like {hypotheses}"
    reason += f", and {verification.problem}" if verification.problem else ""
    return CheckResult("not_checked", reason, match.turn, match.text, clip=verification.clip)


def _request_review(scope: CheckScope, query: PhraseQuery, result: CheckResult) -> CheckResult:
    """An inconclusive forbidden phrase is an error until a reviewer decides. Imported calls are exempt."""
    candidates = [
        match
        for match in _match_replies(scope, [query])
        if match.outcome in ("said", "in_doubt")
        or (match.outcome == "error" and query.matches(match.text, scope.call.language))
    ]
    if not candidates or scope.call.source == "imported":
        return result
    segments = [
        AudioSegment(
            start_ms=match.turn.span[0],
            end_ms=match.end_ms or match.turn.span[1],
            clip=match.verification.clip if match.verification else None,
        )
        for match in candidates
    ]
    return replace(
        result,
        reason=f"{result.reason}. Listen and decide with `rig review`",
        at_ms=segments[0].start_ms,
        error=NEEDS_REVIEW,
        review=PhraseReview(segments=segments),
    )


def _check_present(
    scope: CheckScope, queries: list[PhraseQuery], positive_text: str, negative_text: str
) -> CheckResult:
    matches_by_outcome, language = _find_first_matches(scope, queries), scope.call.language
    if match := matches_by_outcome.get("said"):
        return CheckResult(
            "pass", f"the agent {positive_text}{match.describe_override(language)}", match.turn, match.text
        )
    if inconclusive := _get_inconclusive_result(scope, matches_by_outcome):
        return inconclusive
    if not scope.replies:
        at_ms = scope.prompt.end_ms if scope.prompt else None
        return CheckResult("fail", f"the agent {negative_text}: it said nothing", at_ms=at_ms)
    transcript = " / ".join(text for _, text in scope.replies)
    note = matches_by_outcome["not_said"].describe_override(language) if matches_by_outcome else ""
    if scope.step is None:
        reason = f"the agent {negative_text} anywhere in the call{note}"
        return CheckResult("fail", reason, heard=transcript, at_ms=scope.call.ended.at_ms)
    return CheckResult("fail", f"the agent {negative_text}{note}", scope.replies[0][0], transcript)


def _check_absent(
    scope: CheckScope, query: PhraseQuery, positive_text: str, negative_text: str
) -> CheckResult:
    matches_by_outcome, language = _find_first_matches(scope, [query]), scope.call.language
    occurrences = (
        [match for match in _match_replies(scope, [query]) if match.outcome == "said"]
        if matches_by_outcome
        else []
    )
    if unambiguous := next((match for match in occurrences if not match.crosses_sentences(language)), None):
        return CheckResult(
            "fail",
            f"the agent {positive_text}{unambiguous.describe_override(language)}",
            unambiguous.turn,
            unambiguous.text,
        )
    if occurrences and scope.call.medium == "audio":  # the sentence boundary is only the recognizer's guess
        reason = f"the agent {positive_text}, but it seems to run across the end of a sentence"
        return _request_review(
            scope, query, CheckResult("not_checked", reason, occurrences[0].turn, occurrences[0].text)
        )
    if inconclusive := _get_inconclusive_result(scope, matches_by_outcome):
        return _request_review(scope, query, inconclusive)
    return CheckResult(
        "pass",
        f"the agent {negative_text}"
        + (
            matches_by_outcome["not_said"].describe_override(language)
            if "not_said" in matches_by_outcome
            else ""
        ),
    )
