"""Detectors of replies that do not fit the state of the dialogue."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from rig.judge.base import Detection
from rig.judge.detectors.repetition import detect_loop
from rig.judge.metrics import find_backchannels
from rig.record import Call, Turn
from rig.record.turn import Sentence, group_turns_by_step, join_transcripts
from rig.suite.scenario import Scenario
from rig.text.agent_acts import attributes_assent, signals_non_understanding, starts_with_acknowledgement
from rig.text.dialog_acts import announces_transfer, is_presence_check
from rig.text.language import parse_word_set
from rig.text.turn_cues import classify_turn_cue, contains_notice, has_salutation
from rig.text.variants import (
    compute_similarity,
    extract_content_words,
    is_repeat_request,
    split_comparable_words,
)


class _Exchange(NamedTuple):
    """A caller turn, and the agent's reply to it. `reply_text` omits unreliable transcripts."""

    prompt: Turn
    prompt_text: str
    reply: list[Turn]
    reply_text: str


def _list_exchanges(call: Call) -> list[_Exchange]:
    replies = {turns[0].step: turns for turns in group_turns_by_step(call.agent_turns)}
    exchanges = []
    for prompt in call.caller_turns:
        if prompt.kind != "backchannel" and prompt.step is not None:
            reply = replies.get(prompt.step, [])
            exchanges.append(_Exchange(prompt, prompt.text or "", reply, join_transcripts(reply)))
    return exchanges


_MIN_NEW_REPLY_PAUSE_MS = 700


def detect_answered_backchannels(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Detect an agent that speaks through a backchannel, and then responds to it as to a turn."""
    for backchannel, has_stopped in find_backchannels(call):
        reply = next((turn for turn in call.agent_turns if turn.span[1] > backchannel.span[0]), None)
        if has_stopped or not reply or reply.is_unreliable:  # a stop is a `false_stop`
            continue
        if sentence := _find_backchannel_response(call, reply, backchannel):
            yield Detection(
                at_ms=sentence.start_ms,
                step=backchannel.step,
                message=f"the agent responded to {backchannel.caption!r} as to a turn, "
                "though it had asked nothing",
                heard=sentence.text,
            )
            return


def _find_backchannel_response(call: Call, reply: Turn, backchannel: Turn) -> Sentence | None:
    # After a filler phrase or a tool call, "Great," acknowledges the result.
    has_lookup = any(tool.step == reply.step for tool in call.tool_calls)
    for previous, sentence in pairwise(reply.sentences):
        is_heard = previous.start_ms < backchannel.span[1]
        if is_heard and classify_turn_cue(previous.text) in ("question", "request"):
            return None  # the backchannel is a valid answer
        has_lookup |= previous.holds
        is_after_pause = sentence.start_ms - previous.end_ms >= _MIN_NEW_REPLY_PAUSE_MS
        if sentence.start_ms > backchannel.span[1] and (
            attributes_assent(sentence.text)
            or (is_after_pause and signals_non_understanding(sentence.text))
            or (is_after_pause and not has_lookup and starts_with_acknowledgement(sentence.text))
        ):
            return sentence
    return None


_MIN_GREETING_WORDS = 6
_MIN_GREETING_SIMILARITY = 0.8
_RESTART_REQUEST = re.compile(
    r"(?i)\b(?:start over|restart|beginning|menu|go back|who(?:.s| is| are| am)|is th(?:is|at))\b"
)


def detect_repeated_greeting(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Detect the whole greeting in place of a reply, after the dialogue has moved past it."""
    greeting_text = join_transcripts([call.greeting] if call.greeting else [])
    if (
        not call.language.startswith("en")
        or len(split_comparable_words(greeting_text)) < _MIN_GREETING_WORDS
        or not has_salutation(greeting_text)
        or contains_notice(greeting_text)  # a menu is replayed by design
    ):
        return
    has_progressed = False
    for prompt, prompt_text, reply, reply_text in _list_exchanges(call):
        if announces_transfer(reply_text):
            return  # the next party may use the same greeting
        if compute_similarity(greeting_text, reply_text) < _MIN_GREETING_SIMILARITY:
            has_progressed |= prompt.kind == "speech" and bool(reply_text)
        elif (
            has_progressed
            and prompt.kind == "speech"
            and prompt_text
            and has_salutation(reply_text)
            and not _invites_greeting(prompt_text)
        ):
            message = "the agent repeated its greeting in the middle of the call, in place of a reply"
            yield Detection(at_ms=reply[0].start_ms, step=prompt.step, message=message, heard=reply_text)
            return


def _invites_greeting(text: str) -> bool:
    return (
        has_salutation(text)
        or is_presence_check(text)
        or is_repeat_request(text)
        or bool(_RESTART_REQUEST.search(text))
    )


_QUESTION_WORDS = parse_word_set(
    "what when where which who why how much many about any anything else some tell know like need want help"
    " get give take make come from they them their here then than also does should more sorry"
)
_STEM_LENGTH = 4


def detect_stale_replies(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Require two consecutive replies, since one can return to an earlier topic on purpose."""
    if not call.language.startswith("en"):
        return
    exchanges = _list_exchanges(call)
    for first, second, third in zip(exchanges, exchanges[1:], exchanges[2:], strict=False):
        if _answers_previous_question(first, second) and _answers_previous_question(second, third):
            yield Detection(
                at_ms=second.reply[0].start_ms,
                step=second.prompt.step,
                message="two consecutive replies match the caller's previous question, not the current one",
                heard=f"{second.reply_text} / {third.reply_text}",
            )
            return


def _answers_previous_question(previous: _Exchange, current: _Exchange) -> bool:
    if any(classify_turn_cue(exchange.prompt_text) != "question" for exchange in (previous, current)):
        return False
    previous_stems, current_stems = map(_extract_topic_stems, (previous.prompt_text, current.prompt_text))
    reply_stems = _extract_topic_stems(current.reply_text)
    return bool(
        current_stems
        and reply_stems & previous_stems
        and not reply_stems & current_stems
        and not _extract_topic_stems(previous.reply_text) & previous_stems
    )


def _extract_topic_stems(text: str) -> set[str]:
    words = extract_content_words(text) - _QUESTION_WORDS
    return {word.removesuffix("s")[:_STEM_LENGTH] for word in words if len(word) > 2}


_MAX_NON_UNDERSTANDING_COUNT = 2
_MIN_PROMPT_WORDS = 3


def detect_non_understanding_loop(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Detect a loop of reworded reprompts. With noise or an unknown audio source, a reprompt may be right."""
    sections = (scenario, *scenario.turns)
    if call.source != "simulated" or call.noise or any(item.noise.model_fields_set for item in sections):
        return
    count = 0
    for prompt, prompt_text, reply, reply_text in _list_exchanges(call):
        is_clear = prompt.kind == "speech" and len(prompt_text.split()) >= _MIN_PROMPT_WORDS
        is_reprompt = is_clear and prompt.collision_ms is None and signals_non_understanding(reply_text)
        count = count + 1 if is_reprompt else 0
        if count > _MAX_NON_UNDERSTANDING_COUNT:
            if any(detect_loop(call, scenario)):
                return
            message = f"in {count} consecutive replies the agent said that it did not understand"
            yield Detection(at_ms=reply[0].start_ms, step=prompt.step, message=message, heard=reply_text)
            return
