"""Detectors of faults in the agent's transcript, DTMF handling and tool calls."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from rig.judge.base import CheckScope, Detection
from rig.judge.detectors.repetition import list_prompted_turns
from rig.judge.metrics import find_caller_wait_end_ms
from rig.record import Call, Finding, ToolCall, Turn
from rig.record.turn import (
    MIN_CONTINUED_SPEECH_MS,
    Recognition,
    Sentence,
    UnreliableCause,
)
from rig.suite.scenario import Scenario
from rig.text.leaks import find_markup, find_reasoning
from rig.text.matching import DIGIT_HOMOPHONES, to_spoken_form
from rig.text.numbers import DIGIT_NAMES

_MIN_DTMF_DIGITS = 4
_DTMF_ONSET_TOLERANCE_MS = 100
"""A DTMF event is sent on key-down, so the prompt can stop slightly before the recorded start."""
_HOMOPHONES = DIGIT_NAMES | DIGIT_HOMOPHONES
_HOMOPHONE = re.compile(rf"(?i)\b(?:{'|'.join(_HOMOPHONES)})\b")
_DIGIT_STRING = re.compile(r"\d(?:[\s,.-]*\d)+")


def detect_lost_dtmf(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn in call.caller_turns:
        if turn.kind == "dtmf" and (
            message := _describe_dtmf_loss(CheckScope(call, scenario, turn.step), turn)
        ):
            yield Detection(at_ms=turn.start_ms, step=turn.step, message=message)


def _describe_dtmf_loss(scope: CheckScope, dtmf_turn: Turn) -> str | None:
    call, step = scope.call, scope.scenario.turns[dtmf_turn.step or 0]
    if not scope.turns and not scope.tool_calls:
        if find_caller_wait_end_ms(call, dtmf_turn.span[1]) - dtmf_turn.span[1] < step.reply_timeout_ms:
            return None
        start_ms, end_ms = dtmf_turn.span
        if any(
            start_ms - _DTMF_ONSET_TOLERANCE_MS < ms < end_ms + MIN_CONTINUED_SPEECH_MS
            for reply in call.agent_turns
            for ms in reply.cuts_ms
        ):
            return "the keys silenced the prompt, and no reply followed"
        is_reply_required = "reply" in step.model_fields_set and step.reply == "required"
        return "the keys got no reply" if is_reply_required else None
    keys = re.sub(r"\D", "", dtmf_turn.text or "")
    tool_digits = [digits for tool in scope.tool_calls for digits in re.findall(r"\d+", str(tool.arguments))]
    read_back = [
        digits for _, text in scope.replies for digits in _extract_digit_strings(text, call.language)
    ]
    if len(keys) < _MIN_DTMF_DIGITS or any(keys in digits for digits in (*tool_digits, *read_back)):
        return None
    if digits := next((digits for digits in tool_digits if _is_partial_sequence(digits, keys)), None):
        return f"the caller pressed {keys}, and a tool was given {digits}"
    # A recognizer miscounts a repeated digit, and an agent may read back only the last four.
    incomplete = (
        digits
        for digits in read_back
        if _is_partial_sequence(_collapse_repeats(digits), _collapse_repeats(keys)) and digits != keys[-4:]
    )
    return (
        f"the caller pressed {keys}, and the agent read back {digits}"
        if (digits := next(incomplete, None))
        else None
    )


def _extract_digit_strings(text: str, language: str) -> list[str]:
    from_names = " ".join(DIGIT_NAMES.get(word, word) for word in to_spoken_form(text, language).split())
    from_homophones = _HOMOPHONE.sub(lambda word: _HOMOPHONES[word[0].lower()], text)
    return [
        re.sub(r"\D", "", digits)
        for form in (text, from_names, from_homophones)
        for digits in _DIGIT_STRING.findall(form)
    ]


def _collapse_repeats(digits: str) -> str:
    return "".join(digit for digit, _ in groupby(digits))


def _is_partial_sequence(digits: str, keys: str) -> bool:
    """Whether `digits` is a subsequence of `keys` with up to half of them missing."""
    remaining = iter(keys)
    return max(2, len(keys) / 2) <= len(digits) < len(keys) and all(digit in remaining for digit in digits)


_IDLE_PROMPT = re.compile(
    r"(?i)\b(?:(?:are )?you still (?:there|here|with (?:me|us)|on the line)|are you there"
    r"|(?:is )?any(?:one|body) (?:still )?there|did i lose you)\b"
)


def detect_spoken_markup(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn in call.agent_turns:
        text = "" if turn.is_unreliable else turn.text or ""
        markup_text = find_markup(text, call.medium == "audio")
        if markup_text and not any(
            markup_text.casefold() in (caller_turn.text or "").casefold() for caller_turn in call.caller_turns
        ):
            yield Detection(
                at_ms=next(
                    (sentence.start_ms for sentence in turn.sentences if markup_text in sentence.text),
                    turn.start_ms,
                ),
                step=turn.step,
                message=f"the agent said {markup_text.strip()!r}, which was not meant for the caller",
                heard=text,
            )
            return


def detect_spoken_reasoning(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn in call.agent_turns:
        if not turn.is_unreliable and (reasoning := find_reasoning(turn.text or "")):
            yield Detection(
                at_ms=next(
                    (sentence.start_ms for sentence in turn.sentences if sentence.text == reasoning),
                    turn.start_ms,
                ),
                step=turn.step,
                message="the agent spoke its reasoning, which is about the caller and not addressed to them",
                heard=turn.text,
            )
            return


def detect_garbled_speech(call: Call, scenario: Scenario) -> Iterator[Detection]:
    """Audio in the wrong format is already reported with its cause."""
    if any(finding.kind in ("unintelligible", "wrong_sample_rate") for finding in call.findings):
        return
    for turn, recognition in _list_unreliable_turns(call, "garbled")[:1]:
        confidence = f" (ASR confidence {recognition.confidence:.0%})" if recognition.confidence else ""
        message = f"the agent's speech is not intelligible{confidence}"
        yield Detection(at_ms=turn.start_ms, step=turn.step, message=message, heard=turn.caption)


def detect_wrong_language(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn, recognition in _list_unreliable_turns(call, "foreign")[:1]:
        yield Detection(
            at_ms=turn.start_ms,
            step=turn.step,
            message=f"the agent spoke the language {recognition.language!r} (probability "
            f"{recognition.language_probability:.0%}), and not {turn.language or call.language!r}",
            heard=turn.caption,
        )


def _list_unreliable_turns(call: Call, cause: UnreliableCause) -> list[tuple[Turn, Recognition]]:
    return [
        (turn, turn.recognition)
        for turn in call.unreliable_replies
        if turn.recognition and turn.recognition.unreliable == cause
    ]


def detect_early_idle_prompt(call: Call, scenario: Scenario) -> Iterator[Detection]:
    for turn in list_prompted_turns(call):
        for previous, sentence in zip([None, *turn.sentences], turn.sentences, strict=False):
            if _IDLE_PROMPT.search(sentence.text) and (
                timing := _describe_early_prompt(call, scenario, previous, sentence)
            ):
                yield Detection(
                    at_ms=sentence.start_ms,
                    step=turn.step,
                    message=f"the agent asked whether the caller was there {timing}",
                    heard=sentence.text,
                )
                return


def _describe_early_prompt(
    call: Call, scenario: Scenario, previous: Sentence | None, prompt: Sentence
) -> str | None:
    at_ms = prompt.start_ms
    if any((tool.start_ms or 0) < at_ms < (tool.end_ms or 2**62) for tool in call.tool_calls):
        return "while its own tool was running"
    if previous and previous.holds and len(previous.text.split()) > 1:
        return "after asking them to wait"
    # "Hello? Sorry, I can't hear you." may precede the prompt, so earlier silences count too.
    earlier = [
        (start_ms, min(end_ms, at_ms))
        for turn in call.turns
        for start_ms, end_ms in turn.spans
        if start_ms < at_ms
    ]
    spans = [*sorted(earlier)[-3:], (at_ms, at_ms)]
    silences_ms = [after[0] - span[1] for span, after in pairwise(spans) if at_ms - after[0] < 3000]
    if not call.caller_turns or at_ms < 3000 or not silences_ms:
        return None
    silence_ms = max(0, *silences_ms)
    return f"after {silence_ms} ms of quiet" if silence_ms < scenario.limits.idle_ms else None


_READ_ONLY_TOOL_NAME = re.compile(
    r"(?i)(?:^|[_.-])(?:get|list|search|look|find|check|fetch|read|view|query|show|verify|validate|calculate"
    r"|retrieve|load|is|has)|(?:status|info|details|hours|menu|availability|balance|time|weather)$"
)
_CONTENTLESS_TURN = re.compile(
    r"(?i)(?:\[\w+\]|\W|hello|hi|hey|um+|uh+|huh|okay|ok|sorry|so|well|anyone|anybody|are|you|still|there"
    r"|can|hear|me)*+"
)
_MIN_RETRY_DELAY_MS = 1000


def detect_repeated_writes(call: Call, scenario: Scenario) -> Iterator[Detection]:
    previous_calls: dict[str, ToolCall] = {}
    for tool in call.tool_calls:
        if tool.fault or tool.valid is False or (tool.status or 200) >= 300:
            continue
        first = previous_calls.get(key := f"{tool.name} {tool.arguments}")
        previous_calls[key] = tool
        if (
            first
            and not _READ_ONLY_TOOL_NAME.search(tool.name)
            and (reason := _describe_unrequested_repeat(call, first, tool))
        ):
            yield Detection(
                at_ms=tool.start_ms,
                step=tool.step,
                message=f"the agent called {tool.name} again with the same arguments, {reason}",
            )


def _describe_unrequested_repeat(call: Call, first: ToolCall, second: ToolCall) -> str | None:
    """Identical calls are legitimate in one step (two burgers) or after a new request ("another one")."""
    if first.step == second.step:
        since_ms = (second.start_ms or 0) - (first.start_ms or 0)
        is_running = since_ms >= _MIN_RETRY_DELAY_MS and (second.start_ms or 0) < (first.end_ms or 2**62)
        return "while the first was still running" if is_running else None
    first_step = -1 if first.step is None else first.step
    between = [turn for turn in call.caller_turns if first_step < (turn.step or 0) <= (second.step or 0)]
    if all(turn.text is not None and _CONTENTLESS_TURN.fullmatch(turn.text) for turn in between):
        return f"though the caller had only said {' '.join(turn.text or '' for turn in between)!r}"
    return None


_NEW_SENTENCE_MS = 700


def detect_invalid_tool_calls(call: Call) -> Iterator[Finding]:
    """A hard gate, unless the agent retried with valid arguments before it spoke."""
    for index, tool in enumerate(call.tool_calls):
        if tool.valid is False:
            later = call.tool_calls[index + 1 :]
            valid_retry = next((other for other in later if other.name == tool.name and other.valid), None)
            replied = _has_speech_between(call, tool, valid_retry)
            outcome = "went on to reply" if replied else "put that right" if valid_retry else "said no more"
            yield Finding(
                kind="invalid_tool_call",
                severity="fail" if replied else "warn",
                at_ms=tool.start_ms,
                step=tool.step,
                message=f"{tool.name} got invalid arguments ({tool.problem}), and the agent {outcome}",
            )


def _has_speech_between(call: Call, invalid_call: ToolCall, valid_retry: ToolCall | None) -> bool:
    if call.medium == "text" or invalid_call.start_ms is None:
        between = call.turns[invalid_call.turns_before : valid_retry.turns_before if valid_retry else None]
        return any(turn.speaker == "agent" for turn in between)
    from_ms = invalid_call.end_ms or invalid_call.start_ms or 0
    until_ms = valid_retry.start_ms if valid_retry and valid_retry.start_ms is not None else float("inf")
    for turn in call.agent_turns:
        previous_end_ms = -float("inf")
        for start_ms, end_ms in turn.spans:
            # A filler that was already being spoken is not a reply to the rejected call.
            is_new = previous_end_ms < from_ms or start_ms - previous_end_ms >= _NEW_SENTENCE_MS
            if from_ms <= start_ms < until_ms and (is_new or not valid_retry):
                return True
            previous_end_ms = end_ms
    return not valid_retry and any(
        turn.span[1] > from_ms + MIN_CONTINUED_SPEECH_MS for turn in call.agent_turns
    )
