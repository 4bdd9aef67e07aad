"""Finding the first turn at which two calls diverge. No scenario, times or score are required."""

import re
from itertools import pairwise, zip_longest
from typing import Any

import orjson

from rig.analysis.alignment import CallJson
from rig.record import Call
from rig.record.comparison import ComparedCall, Divergence, TranscriptTurn
from rig.text.language import get_language, parse_word_set
from rig.text.lexicon import MONTH_NAMES
from rig.text.normalizer import normalize_tokens
from rig.text.tokenizer import TokenKind, tokenize
from rig.text.variants import split_comparable_words

MIN_SIMILARITY = 0.5

_TRANSFER = "transfer"
_DATE_WORDS = parse_word_set(
    "monday tuesday wednesday thursday friday saturday sunday today tonight tomorrow yesterday noon midnight"
)
_NUMBER_QUALIFIERS = parse_word_set("am pm minus")


def divergence_of(first: Call | CallJson, second: Call | CallJson) -> Divergence | None:
    """Return None if the calls do not diverge."""
    records = [
        orjson.loads(call.model_dump_json()) if isinstance(call, Call) else call for call in (first, second)
    ]
    transcripts = list(map(_build_transcript, records))
    language, expectation_turn = records[0].get("language", "en"), _find_expectation_divergence(records)
    for turn, pair in enumerate(zip_longest(*transcripts)):
        difference = _compare_turns(pair[0], pair[1], language)
        if difference := difference or ({"reason": "expectation"} if turn == expectation_turn else None):
            first_call, second_call = (
                ComparedCall(call=record["id"], verdict=record["verdict"], turns=turns)
                for record, turns in zip(records, transcripts, strict=True)
            )
            return Divergence(turn=turn, calls=(first_call, second_call), **difference)
    return None


def compute_similarity(first: str, second: str) -> float:
    """Return the Jaccard similarity of word bigrams, or of words if either text has at most one word."""
    words = [split_comparable_words(text.replace("'", "").replace("\u2019", "")) for text in (first, second)]
    has_bigrams = min(map(len, words)) > 1
    first_set, second_set = ({*(pairwise(tokens) if has_bigrams else tokens)} for tokens in words)
    shared_count = len(first_set & second_set)
    return (
        shared_count / (len(first_set) + len(second_set) - shared_count) if first_set or second_set else 1.0
    )


def _compare_turns(
    first: TranscriptTurn | None, second: TranscriptTurn | None, language: str
) -> dict[str, Any] | None:
    if first is None or second is None:
        return {"reason": "ending"}
    if first.speaker != second.speaker:
        return {"reason": "speaker"}
    if sorted(first.tools) != sorted(second.tools):  # parallel tool calls arrive in any order
        return {"reason": "tools"}
    if first.ending != second.ending:
        transfers = any((turn.ending or "").startswith(_TRANSFER) for turn in (first, second))
        return {"reason": "transfer" if transfers else "ending"}
    if first.text is None or second.text is None or first.text == second.text:
        return None
    similarity = compute_similarity(first.text, second.text)
    if similarity < MIN_SIMILARITY:
        return {"reason": "wording", "similarity": round(similarity, 3)}
    return {"reason": "number"} if _has_different_values(first.text, second.text, language) else None


def _has_different_values(first: str, second: str, language: str) -> bool:
    """Whether a number, date or time differs. "$12.50" and "twelve fifty" are the same value."""
    values = [_extract_values(text, language) for text in (first, second)]
    if values[0] == values[1]:
        return False
    # A recognizer may group the same digits differently: "4071", or "four zero seven one".
    if len(values[0]) == len(values[1]):
        return True
    is_digit_by_digit = any(all(len(value) == 1 for value in side if value.isdigit()) for side in values)
    return not (is_digit_by_digit and "".join(values[0]) == "".join(values[1]))


def _extract_values(text: str, language_code: str) -> list[str]:
    language = get_language(language_code)
    tokens, values = normalize_tokens(tokenize(text, language), language), []
    for index, token in enumerate(tokens):
        neighbors = tokens[max(index - 1, 0) : index + 2]
        is_beside_number = any(neighbor.kind is not TokenKind.WORD for neighbor in neighbors)
        if token.kind not in (TokenKind.WORD, TokenKind.CURRENCY):
            values += re.split("[.:]", re.sub("[.:]00$", "", token.text))
        elif token.text in _DATE_WORDS or (is_beside_number and token.text in _NUMBER_QUALIFIERS):
            values.append(token.text)
        elif month := MONTH_NAMES.get(token.text):
            values += [month.lower()] if is_beside_number or token.text not in ("may", "mar", "jan") else []
    return values


def _find_expectation_divergence(records: list[CallJson]) -> int | None:
    """The index of the first turn at which an expectation fails in one call and passes in the other."""
    turn_indices = []
    for record, other in (records, records[::-1]):
        passed = {
            (expectation["expected"], expectation["step"])
            for expectation in other.get("expectations", ())
            if expectation["outcome"] == "pass"
        }
        turn_indices += [
            _locate_failure(record, expectation)
            for expectation in record.get("expectations", ())
            if expectation["outcome"] == "fail" and (expectation["expected"], expectation["step"]) in passed
        ]
    return min(turn_indices, default=None)


def _locate_failure(record: CallJson, expectation: CallJson) -> int:
    """Return the index of the reply that failed. A call-level expectation fails on the last turn."""
    turns, step = record["turns"], expectation["step"]
    replies = [(index, turn) for index, turn in enumerate(turns) if turn["speaker"] == "agent"]
    findings = [finding for finding in record["findings"] if finding["expected"] == expectation["expected"]]
    if step is None and findings:
        step, at_ms = findings[0]["step"], findings[0]["at_ms"]
        if at_ms is not None and (exact := [index for index, turn in replies if turn["start_ms"] == at_ms]):
            return exact[0]
    return next(
        (index for index, turn in replies if step is not None and turn["step"] == step), len(turns) - 1
    )


def _build_transcript(record: CallJson) -> list[TranscriptTurn]:
    turns, ended = record["turns"], record["ended"]
    transcript = [TranscriptTurn(turn["speaker"], turn["text"]) for turn in turns]
    if not transcript:
        return transcript
    for tool in record["tool_calls"]:
        arguments = orjson.dumps(tool["arguments"], option=orjson.OPT_SORT_KEYS).decode()
        transcript[min(_find_reply_index(tool, turns), len(transcript) - 1)].tools += (
            f"{tool['name']} {arguments}",
        )
    if ended["reason"] == _TRANSFER:
        transcript[-1].ending = f"{_TRANSFER} to {ended['target']}" if ended.get("target") else _TRANSFER
    elif ended["by"] == "agent":
        transcript[-1].ending = "ends the call"
    return transcript


def _find_reply_index(tool: CallJson, turns: list[CallJson]) -> int:
    """Return the index of the reply that the tool call belongs to, or `len(turns)` if it is unknown."""
    if tool.get("turns_before") is not None:
        return int(tool["turns_before"])
    caller_turns = [(index, turn) for index, turn in enumerate(turns) if turn["speaker"] == "caller"]
    if tool["step"] is not None:
        before = [index for index, turn in caller_turns if turn["step"] == tool["step"]]
    elif tool["start_ms"] is not None:
        before = [index for index, turn in caller_turns if (turn["start_ms"] or 0) <= tool["start_ms"]]
    else:
        return len(turns)
    return before[-1] + 1 if before else 0
