"""Detectors of repetition: consecutive equal replies, two answers to one turn, and a repeated sentence."""

import re
from collections.abc import Iterator
from itertools import pairwise

from rig.judge.base import Detection
from rig.record import Call, Turn
from rig.record.turn import Sentence, contains_redaction, group_turns_by_step, join_transcripts
from rig.suite.scenario import Scenario
from rig.text.matching import to_spoken_form
from rig.text.tokenizer import split_sentences
from rig.text.variants import (
    LOOP_SIMILARITY,
    compute_content_overlap,
    compute_similarity,
    extract_content_words,
    is_loop,
    is_repeat_request,
    split_comparable_words,
)

_MIN_DUPLICATE_OVERLAP = 0.7
_DUPLICATE_PAUSE_RANGE_MS = (250, 4000)
"""The pause between two answers to one turn. After a longer pause, the agent is prompting a silent caller."""
_MAX_SENTENCES = 24
_REPETITION_CUE = re.compile(r"(?i)\b(?:repeat|again|once more|confirm|recap|that.?s|that is|correct)\b")


def detect_loop(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Yield at most one detection. Restarting an interrupted reply is not a loop."""
    replies = [turns for turns in group_turns_by_step(list_prompted_turns(call)) if turns[0].step is not None]
    interrupted_steps = {turn.step for turn in _get_vendor_interrupted_turns(call)}
    for earlier, later in pairwise(replies):
        previous_text, text = join_transcripts(earlier), join_transcripts(later)
        if (
            earlier[-1].stop_ms is None
            and earlier[0].step not in interrupted_steps
            and not contains_redaction(text)
            and not any(turn.is_unreliable for turn in (*earlier, *later))
            and is_loop(
                previous_text, _get_caller_text(call, later[0].step), text, scenario.limits.loop_likeness
            )
            and not _is_caused_by_caller(call, earlier, later)
        ):
            yield Detection(
                at_ms=later[0].start_ms,
                step=later[0].step,
                message=f"two replies in a row are {compute_similarity(previous_text, text):.0%} alike",
                heard=f"{previous_text} / {text}",
            )
            return
    # The live transcript can differ slightly from the final one.
    if call.ended.reason == "loop" and not (len(replies) > 1 and _is_caused_by_caller(call, *replies[-2:])):
        message = "the caller hung up, having heard the same reply twice in a row"
        yield Detection(at_ms=call.ended.at_ms, message=message)


def _get_caller_text(call: Call, step: int | None) -> str:
    return next((turn.intended or turn.text or "" for turn in call.caller_turns if turn.step == step), "")


def _has_caller_repeated(call: Call, first_step: int | None, second_step: int | None) -> bool:
    first, second = _get_caller_text(call, first_step), _get_caller_text(call, second_step)
    return bool(split_comparable_words(first)) and compute_similarity(first, second) >= LOOP_SIMILARITY


def _is_caused_by_caller(call: Call, earlier: list[Turn], later: list[Turn]) -> bool:
    """Equal turns of the caller get equal replies, unless the agent made the caller repeat itself."""
    if not _has_caller_repeated(call, earlier[0].step, later[0].step):
        return False
    text = join_transcripts(earlier)
    preceding = call.agent_turns[: call.agent_turns.index(earlier[0])][-1:]
    return (
        not is_repeat_request(text)
        and compute_similarity(join_transcripts(preceding), text) < LOOP_SIMILARITY
    )


def _get_vendor_interrupted_turns(call: Call) -> list[Turn]:
    return (
        [call.turns[index] for index in call.origin.interrupted if index < len(call.turns)]
        if call.origin
        else []
    )


def list_prompted_turns(call: Call) -> list[Turn]:
    """Return the agent turns, excluding those spoken while the dynamic caller was generating its reply."""
    silent_steps = call.caller.silent_steps if call.caller else set()
    return [turn for turn in call.agent_turns if turn.step not in silent_steps]


def detect_double_replies(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turns in group_turns_by_step(call.agent_turns):
        sentences = [sentence for turn in turns for sentence in turn.sentences if not sentence.holds]
        if 1 < len(sentences) <= _MAX_SENTENCES and (answers := _split_duplicate_answers(sentences)):
            first, second = answers
            if not any(first[0].start_ms < turn.span[0] < second[0].start_ms for turn in call.caller_turns):
                yield Detection(
                    at_ms=second[0].start_ms,
                    step=turns[0].step,
                    message="the agent gave the same answer twice, with nothing from the caller between",
                    heard=f"{_join_sentences(first)} / {_join_sentences(second)}",
                )


def _split_duplicate_answers(sentences: list[Sentence]) -> tuple[list[Sentence], list[Sentence]] | None:
    for index in range(1, len(sentences)):
        if (
            _DUPLICATE_PAUSE_RANGE_MS[0]
            <= sentences[index].start_ms - sentences[index - 1].end_ms
            <= _DUPLICATE_PAUSE_RANGE_MS[1]
        ):
            first, second = _join_sentences(sentences[:index]), _join_sentences(sentences[index:])
            is_intentional = len(_REPETITION_CUE.findall(second)) > len(_REPETITION_CUE.findall(first))
            if (
                not is_intentional
                and not contains_redaction(second)
                and compute_content_overlap(first, second) >= _MIN_DUPLICATE_OVERLAP
            ):
                return sentences[:index], sentences[index:]
    return None


def _join_sentences(sentences: list[Sentence]) -> str:
    return " ".join(sentence.text for sentence in sentences)


_MIN_SENTENCE_SIMILARITY = 0.85
_MIN_SENTENCE_WORDS = 4
_MIN_CONTENT_WORDS = 3
_MIN_UNINTERRUPTED_CONTENT_WORDS = 5
"""A shorter sentence may be a template for consecutive replies: "I have added that to your order."."""
_MAX_CLARIFICATION_WORDS = 4
_MAX_COMPARED_SENTENCES = 60
_MAX_REPEAT_PAUSE_MS = 3000
_BOUNDARY_TOLERANCE_MS = 300
_REQUEST_OR_APOLOGY = re.compile(
    r"(?i)[?\uff1f]|\b(?:please|sorry|apologi[sz]e|let (?:me|us) know"
    r"|anything else|(?:can|could|would) you)\b"
)


def detect_repeated_sentence(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Yield at most one detection. A reply that is a `loop` or a `double_reply` is not reported again."""
    double_steps = {detection.step for detection in detect_double_replies(call, scenario)}
    replies = group_turns_by_step(turn for turn in list_prompted_turns(call) if not turn.is_unreliable)
    for previous, reply in zip([None, *replies], replies, strict=False):
        step = reply[0].step
        if step is None or step in double_steps:  # a menu before the greeting repeats its options
            continue
        if sentence := _find_repeat_within(call, reply):
            message = "the agent said a sentence twice in one reply"
        elif previous and (sentence := _find_repeat_across(call, scenario, previous, reply)):
            message = "the agent repeated a sentence that the caller had already heard"
        else:
            continue
        at_ms = sentence.start_ms if reply[0].spans else reply[0].start_ms
        yield Detection(at_ms=at_ms, step=step, message=message, heard=sentence.text)
        return


def _list_sentences(reply: list[Turn]) -> list[Sentence]:
    """The sentences of a turn without audio have the time 0."""
    sentences = [
        sentence
        for turn in reply
        for sentence in turn.sentences
        or [Sentence(text=text, start_ms=0, end_ms=0) for text in split_sentences(turn.text or "")]
    ]
    return sentences[:_MAX_COMPARED_SENTENCES]


def _is_repeat(first: Sentence, second: Sentence, min_content_words: int = _MIN_CONTENT_WORDS) -> bool:
    """Sentences that differ in a content word, such as a day or a number, are items of a list."""
    content_words = extract_content_words(second.text)
    return (
        not second.holds
        and len(split_comparable_words(second.text)) >= _MIN_SENTENCE_WORDS
        and len(content_words) >= min_content_words
        and content_words == extract_content_words(first.text)
        and compute_similarity(first.text, second.text) >= _MIN_SENTENCE_SIMILARITY
        and not contains_redaction(second.text)
    )


def _find_repeat_within(call: Call, reply: list[Turn]) -> Sentence | None:
    if is_repeat_request(_get_caller_text(call, reply[0].step)):
        return None
    sentences = _list_sentences(reply)
    first_index = 0
    for index, (before, sentence) in enumerate(pairwise(sentences), start=1):
        # After a long pause the agent is prompting a silent caller, and after a cue it repeats on purpose.
        if sentence.start_ms - before.end_ms > _MAX_REPEAT_PAUSE_MS or _REPETITION_CUE.search(before.text):
            first_index = index
        if any(_is_repeat(earlier, sentence) for earlier in sentences[first_index:index]):
            return sentence
    return None


def _find_repeat_across(
    call: Call, scenario: Scenario, previous: list[Turn], reply: list[Turn]
) -> Sentence | None:
    prompt = next((turn for turn in call.caller_turns if turn.step == reply[0].step), None)
    if not (prompt and prompt.kind == "speech" and prompt.text) or _is_clarification_request(prompt.text):
        return None
    if _has_caller_repeated(call, previous[0].step, prompt.step):
        return None
    if previous[-1] in _get_vendor_interrupted_turns(call):  # its transcript may have unspoken sentences
        return None
    heard = _list_sentences(previous)
    if was_interrupted := previous[-1].stop_ms is not None:
        heard = [item for item in heard[:-1] if item.end_ms <= prompt.span[0] + _BOUNDARY_TOLERANCE_MS]
    elif compute_similarity(*map(join_transcripts, (previous, reply))) >= scenario.limits.loop_likeness:
        return None
    min_content_words = _MIN_CONTENT_WORDS if was_interrupted else _MIN_UNINTERRUPTED_CONTENT_WORDS
    for sentence in _list_sentences(reply):
        if any(_is_repeat(earlier, sentence, min_content_words) for earlier in heard) and not (
            _REQUEST_OR_APOLOGY.search(sentence.text) or _is_prompted_by_caller(call, prompt, sentence.text)
        ):
            return sentence
    return None


def _is_clarification_request(text: str) -> bool:
    """A short question, such as "What time?", asks for part of the previous reply."""
    last_sentence = split_sentences(text)[-1] if text.strip() else ""
    is_short_question = last_sentence.endswith("?") and len(text.split()) <= _MAX_CLARIFICATION_WORDS
    return is_short_question or is_repeat_request(text)


def _is_prompted_by_caller(call: Call, prompt: Turn, text: str) -> bool:
    """Whether `text` is on the topic of `prompt`, or reads back what the caller has said so far."""

    def extract_spoken_words(text: str | None) -> set[str]:
        return extract_content_words(to_spoken_form(text or "", call.language))

    words = extract_spoken_words(text)
    earlier_turns = call.caller_turns[: call.caller_turns.index(prompt)]
    caller_words = {word for turn in earlier_turns for word in extract_spoken_words(turn.text)}
    return bool(
        words & extract_spoken_words(prompt.text)
        or _REPETITION_CUE.search(text)
        or 2 * len(words & caller_words) >= len(words)
    )
