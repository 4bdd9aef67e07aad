"""Builds the agent's turns from speech spans: latency, stop time, sentence timing and tool dead air."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise

from rig.audio.clip import Span
from rig.record import ToolCall, Turn
from rig.record.turn import MAX_RESUMED_PAUSE_MS, Sentence
from rig.speech.capture import PlayoutLog
from rig.text.dialog_acts import ends_with_filler_phrase
from rig.text.matching import to_spoken_form
from rig.text.tokenizer import split_sentences

_MAX_SNAP_MS = 450
_ANSWER_PAUSE_MS = 400
"""After a shorter pause the caller did not wait for the answer, so the opening words were no filler."""


def add_sentences(turn: Turn, language: str) -> None:
    """Set the sentences of a transcribed turn, and `answer_ms` if it opens with a filler phrase."""
    if not (texts := split_sentences(turn.text or "")):
        return
    spoken = [to_spoken_form(text, language) for text in texts]
    turn.spoken_words = sum(len(text.split()) for text in spoken)
    boundaries = _estimate_sentence_boundaries(turn.spans, [len(text) + 1 for text in spoken])
    turn.sentences = [
        Sentence(
            text=text, start_ms=start[1], end_ms=end[0], holds=bool(ends_with_filler_phrase(text, language))
        )
        for text, (start, end) in zip(texts, pairwise(boundaries), strict=True)
    ]
    turn.ends_on_hold = bool(ends_with_filler_phrase(turn.text or "", language, include_fillers=False))
    if turn.latency_ms is None:
        return
    for count, (sentence, following) in enumerate(pairwise(turn.sentences), start=1):
        if not (sentence.holds or ends_with_filler_phrase(" ".join(texts[:count]), language)):
            continue
        if following.start_ms - sentence.end_ms >= _ANSWER_PAUSE_MS and _contains_only_fillers(
            turn.sentences[:count]
        ):
            turn.answer_ms = turn.latency_ms + following.start_ms - turn.span[0]


def _contains_only_fillers(sentences: list[Sentence]) -> bool:
    """A sentence of one or two words, such as "Great.", is not an answer either."""
    return all(sentence.holds or len(sentence.text.split()) <= 2 for sentence in sentences)


def _estimate_sentence_boundaries(spans: list[tuple[int, int]], sizes: list[int]) -> list[tuple[int, int]]:
    """Return, for each sentence boundary, the end of the preceding speech and the start of the following.

    ASR word timestamps drift, so a boundary is estimated from character counts and snapped to a pause.
    """
    cumulative_ms = list(accumulate(end - start for start, end in spans))
    pauses = [(before[1], after[0]) for before, after in pairwise(spans)]
    boundaries = [(spans[0][0], spans[0][0])]
    first_free, done_ms, done_size = 0, 0, 0
    for size in accumulate(sizes[:-1]):
        estimated_ms = done_ms + (cumulative_ms[-1] - done_ms) * (size - done_size) / (sum(sizes) - done_size)

        def compute_cost_ms(index: int, estimated_ms: float = estimated_ms) -> float:
            """A long pause is far more likely to be a sentence boundary."""
            return (
                abs(cumulative_ms[index] - estimated_ms) - min(pauses[index][1] - pauses[index][0], 2000) / 4
            )

        best_pause = min(range(first_free, len(pauses)), key=compute_cost_ms, default=None)
        if best_pause is not None and compute_cost_ms(best_pause) < _MAX_SNAP_MS:
            boundaries.append(pauses[best_pause])
            first_free, done_ms, done_size = best_pause + 1, cumulative_ms[best_pause], size
        else:
            index = next((index for index, ms in enumerate(cumulative_ms) if ms >= estimated_ms), -1)
            at_ms = max(boundaries[-1][1], round(spans[index][1] - (cumulative_ms[index] - estimated_ms)))
            boundaries.append((at_ms, at_ms))
            first_free = max(first_free, index)
    return [*boundaries, (spans[-1][1], spans[-1][1])]


def annotate_tool_call(tool: ToolCall, turns: Sequence[Turn], call_end_ms: int) -> None:
    """Set `tool.step` and `tool.dead_air_ms`."""
    assert tool.start_ms is not None
    prompts = [turn for turn in turns if turn.speaker == "caller" and turn.kind != "backchannel"]
    tool.step = next((turn.step for turn in reversed(prompts) if turn.span[0] <= tool.start_ms), None)

    answered_ms = call_end_ms if tool.end_ms is None else tool.end_ms
    sounds = sorted((*span, turn.speaker) for turn in turns for span in turn.spans)
    next_sound = next((sound for sound in sounds if sound[1] > answered_ms), None)
    # If the agent says no more, the silence after the tool returns is the caller's own wait.
    until_ms = max(answered_ms, next_sound[0]) if next_sound and next_sound[2] == "agent" else answered_ms
    # The silence before the request is end-of-turn detection, STT and the model, not the tool.
    silence_start_ms, max_silence_ms = tool.start_ms, 0
    for start_ms, end_ms, _ in [*sounds, (until_ms, until_ms, "")]:
        max_silence_ms = max(max_silence_ms, min(start_ms, until_ms) - silence_start_ms)
        silence_start_ms = max(silence_start_ms, end_ms)
    tool.dead_air_ms = float(max_silence_ms)


_PAUSE_UNDER_CALLER_MS = 1000
"""An agent that resumes this soon, while the caller is still speaking, did not yield the turn."""
_PAUSE_AFTER_CALLER_MS = 500
_MAX_PAUSE_MS = 1500
"""Up to this duration, silence after a completed sentence may be only a pause."""


def build_agent_turns(
    spans: Sequence[Span], caller_turns: Sequence[Turn], playout_log: PlayoutLog, cuts_ms: Collection[int]
) -> list[Turn]:
    """`cuts_ms` are the end times of the truncated spans. Sets `collision_ms` on the caller turns."""
    prompts = [turn for turn in caller_turns if turn.kind != "backchannel"]
    prompt_starts = [turn.span[0] for turn in prompts]
    for caller_turn in prompts:
        start_ms = caller_turn.span[0]
        onset_ms = next((span.start_ms for span in spans if span.end_ms > start_ms), None)
        if onset_ms is None or onset_ms >= caller_turn.span[1]:
            continue
        # Audio that was queued before the caller began is no reaction, however late it plays.
        if caller_turn.is_resumption(min(onset_ms, playout_log.get_arrival_ms(onset_ms))):
            caller_turn.collision_ms = max(onset_ms, start_ms)
    turns: list[Turn] = []
    for span in spans:
        index = bisect_right(prompt_starts, span.start_ms) - 1
        prompt = prompts[index] if index >= 0 else None
        is_resumed = bool(prompt and _is_resumed_speech(turns[-1] if turns else None, span, prompt))
        if is_resumed:  # the span belongs to the previous prompt
            prompt = prompts[index - 1] if index else None
        if turns and (
            prompt is None
            or (
                turns[-1].step == prompt.step
                if is_resumed
                else _continues_turn(turns[-1], span, prompt, playout_log)
            )
        ):
            turns[-1].spans.append((span.start_ms, span.end_ms))
            turns[-1].end_ms = span.end_ms
            continue
        turn = Turn(speaker="agent", start_ms=span.start_ms, end_ms=span.end_ms, spans=[span])
        if prompt:
            turn.step = prompt.step
            if turns and _may_have_paused(turns[-1], span, prompt, cuts_ms):
                turns[-1].stop_is_doubtful = True
            elif (
                prompt.kind == "speech"
                and span.start_ms >= prompt.span[1]
                and not (prompt.collision_ms is not None and turns and turns[-1].span[1] > prompt.span[1])
            ):
                turn.latency_ms = float(span.start_ms - prompt.span[1])
        turns.append(turn)
    for turn in turns:
        turn.cuts_ms = [end_ms for _, end_ms in turn.spans if end_ms in cuts_ms]
        _set_stop_time(turn, prompts[bisect_right(prompt_starts, turn.span[0]) :])
    return turns


def _is_resumed_speech(previous: Turn | None, span: Span, prompt: Turn) -> bool:
    """Whether `span` collided with `prompt`, or continues such speech from an agent that did not yield."""
    if prompt.collision_ms is None:
        return False
    if span.start_ms == prompt.collision_ms:
        return True
    if not previous or previous.step == prompt.step:
        return False
    has_yielded = previous.span[1] <= prompt.span[1] <= span.start_ms
    return not has_yielded and span.start_ms - previous.span[1] < MAX_RESUMED_PAUSE_MS


def _may_have_paused(turn: Turn, span: Span, prompt: Turn, cuts_ms: Collection[int]) -> bool:
    start_ms, end_ms = turn.span
    was_interrupted = prompt.kind != "silence" and start_ms < prompt.span[0] < end_ms
    return was_interrupted and end_ms not in cuts_ms and span.start_ms - end_ms < _MAX_PAUSE_MS


def _set_stop_time(turn: Turn, later_prompts: Sequence[Turn]) -> None:
    barge_in = next((prompt for prompt in later_prompts if prompt.kind != "silence"), None)
    if barge_in and barge_in.collision_ms is None and barge_in.span[0] < turn.span[1]:
        turn.stop_ms = float(turn.span[1] - barge_in.span[0])


def _continues_turn(turn: Turn, span: Span, prompt: Turn, playout_log: PlayoutLog) -> bool:
    """Whether `span` continues `turn`, rather than starting the reply to `prompt`."""
    prompt_start_ms, prompt_end_ms = prompt.span
    turn_start_ms, turn_end_ms = turn.span
    if turn_start_ms >= (prompt_start_ms if prompt.kind == "silence" else prompt_end_ms):
        return True
    if playout_log.get_arrival_ms(span.start_ms) < min(prompt_end_ms, turn_end_ms):
        return True  # the audio was queued before the caller finished
    pause_ms = span.start_ms - turn_end_ms
    if span.start_ms < prompt_end_ms:
        return pause_ms < _PAUSE_UNDER_CALLER_MS
    was_cleared = any(prompt_start_ms <= at_ms <= span.start_ms for at_ms in playout_log.clears_ms)
    return pause_ms < _PAUSE_AFTER_CALLER_MS and not was_cleared
