"""Builds a recorded call's turns from each speaker's speech spans, with text and timings.

A recording has no caller script, playout queue or `clear` events, so turns and cut-offs are inferred from
the audio. Text from an exported transcript replaces ASR output, as it is more accurate on names and numbers.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import hypot

from rapidfuzz.distance import LCSseq, Levenshtein
from rapidfuzz.fuzz import ratio

from rig.audio.clip import SILENCE_POWER, Span, db_to_power, sum_durations_ms
from rig.audio.files import StoredTrack
from rig.production.audio.decoding import (
    WINDOW_MS,
    clip_spans,
    compute_coverage,
    find_overlapping,
    merge_spans,
    shift_spans,
    split_windows,
)
from rig.production.audio.separation import SPEAKERS, estimate_turn_spans, get_transcript_spans
from rig.record import Finding, Turn
from rig.record.turn import MIN_CONTINUED_SPEECH_MS, Recognition
from rig.speech.analysis import RecognizerConfig, extract_speech, transcribe_clip
from rig.speech.asr import join_texts
from rig.speech.audio_quality import detect_format_errors, measure_audio_quality
from rig.speech.capture import PlayoutLog
from rig.speech.reliability import accept_bilingual_opening, select_worst_recognition
from rig.speech.segmentation import PAUSE_MS, find_truncated_ends
from rig.speech.turns import add_sentences, build_agent_turns
from rig.speech.voice_profile import add_voice_profiles
from rig.text.dialog_acts import is_backchannel

_CLICK_MS = 60
"""Shorter caller sounds are lip smacks and are ignored. From an agent they are truncated words."""
_BREATH_MS = 700
_MAX_PAUSE_MS = 2000
_REACTION_MS = 300
"""A caller who resumes before the agent has spoken for this long is continuing the same turn."""
_FLOOR_PAUSE_MS = 700
"""An agent that pauses for less than this still holds the floor."""
_MAX_BACKCHANNEL_MS = 1500
_MAX_UNTRANSCRIBED_BACKCHANNEL_MS = 600


def build_caller_turns(spans: Sequence[Span], agent: Sequence[Span]) -> list[Turn]:
    turns: list[Turn] = []
    for span in spans:
        if sum_durations_ms([span]) < _CLICK_MS:
            continue
        if turns and _is_same_turn(Span(turns[-1].span[1], span.start_ms), agent):
            turns[-1].spans.append((span.start_ms, span.end_ms))
            turns[-1].end_ms = span.end_ms
        else:
            turns.append(Turn(speaker="caller", start_ms=span.start_ms, end_ms=span.end_ms, spans=[span]))
    return turns


def mark_backchannels(
    turns: Sequence[Turn], agent: Sequence[Span], is_cut_off: Callable[[Span], bool], language: str
) -> None:
    for turn in turns:
        if _is_backchannel(turn, agent, is_cut_off, language):
            turn.kind = "backchannel"


def _is_same_turn(pause: Span, agent: Sequence[Span]) -> bool:
    pause_ms = pause.end_ms - pause.start_ms
    spoken_ms = sum_durations_ms(clip_spans(agent, pause))
    return pause_ms < _BREATH_MS or (pause_ms < _MAX_PAUSE_MS and spoken_ms < _REACTION_MS)


def _is_backchannel(
    turn: Turn, agent: Sequence[Span], is_cut_off: Callable[[Span], bool], language: str
) -> bool:
    """A "yeah" at the end of a question is an answer, so require that the agent continues or is cut off."""
    start_ms, end_ms = turn.span
    if end_ms - start_ms > _MAX_BACKCHANNEL_MS or not find_overlapping(
        agent, start_ms - _FLOOR_PAUSE_MS, start_ms
    ):
        return False
    overlapping = find_overlapping(agent, start_ms, end_ms)
    agent_continues = bool(
        overlapping
        and find_overlapping(agent, start_ms + MIN_CONTINUED_SPEECH_MS, end_ms + MIN_CONTINUED_SPEECH_MS)
    )
    is_acknowledgement = None if turn.text is None else is_backchannel(turn.text, language)
    if is_acknowledgement is None:
        return agent_continues and end_ms - start_ms < _MAX_UNTRANSCRIBED_BACKCHANNEL_MS
    return is_acknowledgement and (agent_continues or any(map(is_cut_off, overlapping)))


MIN_WORD_MATCH = 0.25
_MIN_TEXT_RATIO = 0.6
"""Keep the ASR text if the transcript's is shorter than this fraction of it: words were omitted."""
_MIN_WORD_SIMILARITY = 60
_TOLERANCE_MS = 700


def compute_word_match(measured: Sequence[Turn], exported: Sequence[Turn]) -> float:
    """Return the fraction of recognized words that the transcript contains in the same order."""
    keys = _normalize_words(measured)
    return LCSseq.similarity(keys, _normalize_words(exported)) / max(1, len(keys))


def align_text_by_words(measured: Sequence[Turn], exported: Sequence[Turn]) -> None:
    """Copy one speaker's transcript text by word alignment, which needs no common clock."""
    turn_indexes = [index for index, turn in enumerate(measured) for _ in _split_at_whitespace(turn)]
    exported_keys, measured_keys = _normalize_words(exported), _normalize_words(measured)
    aligned_pairs = [
        pair
        for op in Levenshtein.opcodes(exported_keys, measured_keys)
        for pair in zip(range(op.src_start, op.src_end), range(op.dest_start, op.dest_end), strict=False)
    ]
    turn_by_word = {position: turn_indexes[other] for position, other in aligned_pairs}
    matched = {
        position
        for position, other in aligned_pairs
        if ratio(exported_keys[position], measured_keys[other]) >= _MIN_WORD_SIMILARITY
    }
    words_by_turn: dict[int, list[str]] = defaultdict(list)
    first = 0
    for words in map(_split_at_whitespace, exported):
        word_indexes = range(first, first := first + len(words))
        # Prefer similar words as anchors: substitutions are unreliable, especially at turn boundaries.
        anchors = [turn_by_word[position] for position in word_indexes if position in matched] or [
            turn_by_word[position] for position in word_indexes if position in turn_by_word
        ]
        if not anchors:
            continue
        turn_index = anchors[0]
        for position, word in zip(word_indexes, words, strict=True):
            turn_index = min(max(turn_by_word.get(position, turn_index), anchors[0]), anchors[-1])
            words_by_turn[turn_index].append(word)
    for index, words in words_by_turn.items():
        turn = measured[index]
        if turn.stop_ms is not None or turn.cuts_ms[-1:] == [turn.end_ms]:
            words = _truncate_to_spoken(words, turn)
        if (
            len(" ".join(words)) >= _MIN_TEXT_RATIO * len(turn.text or "")
            or len(_split_at_whitespace(turn)) <= 2
        ):
            turn.text = " ".join(words)


def _truncate_to_spoken(words: list[str], turn: Turn) -> list[str]:
    """Truncate to the words that were spoken. Vendors often log an interrupted reply in full."""
    keys, recognized = list(map(_normalize_word, words)), " ".join(_normalize_words([turn]))
    counts = range(min(len(words), 2 * len(_split_at_whitespace(turn)) + 5), 0, -1)
    return words[: min(counts, key=lambda count: Levenshtein.distance(" ".join(keys[:count]), recognized))]


def align_text_by_times(measured: Sequence[Turn], transcript: Sequence[Turn], speech: Sequence[Span]) -> None:
    """Copy one speaker's text by time, without ASR. Text that spans two turns is divided by duration."""
    if not measured:
        return
    spans = [Span(*turn.span) for turn in measured]
    by_start = {turn.span[0]: turn for turn in measured}
    for exported, (start_ms, end_ms) in estimate_turn_spans(transcript, speech):
        if exported.speaker != measured[0].speaker:
            continue
        parts = clip_spans(spans, (start_ms, end_ms)) or clip_spans(
            spans, (start_ms - _TOLERANCE_MS, end_ms + _TOLERANCE_MS)
        )
        words, done_ms, total_ms = _split_at_whitespace(exported), 0, sum_durations_ms(parts)
        for part in parts:
            first = round(len(words) * done_ms / total_ms)
            done_ms += sum_durations_ms([part])
            if part_words := words[first : round(len(words) * done_ms / total_ms)]:
                turn = by_start[find_overlapping(spans, *part)[0].start_ms]
                turn.text = " ".join([*_split_at_whitespace(turn), *part_words])


def _split_at_whitespace(turn: Turn) -> list[str]:
    return (turn.text or "").split()


def _normalize_word(word: str) -> str:
    return re.sub(r"[\W_]", "", word.casefold())


def _normalize_words(turns: Sequence[Turn]) -> list[str]:
    return [_normalize_word(word) for turn in turns for word in _split_at_whitespace(turn)]


def transcribe_turns(
    turns: Sequence[Turn],
    tracks: Mapping[str, StoredTrack],
    recognizer: RecognizerConfig,
    language: str,
    on_progress: Callable[[int], None],
) -> None:
    """`on_progress` receives the milliseconds of speech in each completed batch."""
    texts: dict[int, list[str | None]] = defaultdict(list)
    recognitions: dict[int, list[Recognition | None]] = defaultdict(list)
    for batch in _batch_spans(turns):
        speakers = [turns[index].speaker for index in batch]
        clips = [extract_speech(tracks[turns[index].speaker], spans) for index, spans in batch.items()]
        results = recognizer.recognize(clips, language, speakers)
        for index, (text, recognition) in zip(batch, results, strict=True):
            texts[index].append(text)
            recognitions[index].append(recognition)
        on_progress(sum(map(sum_durations_ms, batch.values())))
    for index, turn_texts in texts.items():
        turns[index].text = join_texts(turn_texts, language)
        turns[index].recognition = select_worst_recognition(recognitions[index])


def _batch_spans(turns: Sequence[Turn]) -> Iterator[dict[int, list[Span]]]:
    """Yield spans by turn index. Only a turn longer than a batch is split across batches."""
    batch: dict[int, list[Span]] = {}
    batch_ms = 0
    for index, turn in enumerate(turns):
        for start_ms, end_ms in turn.spans:
            for from_ms in range(start_ms, end_ms, WINDOW_MS):
                if batch_ms >= WINDOW_MS * (2 if index in batch else 1):
                    yield batch
                    batch, batch_ms = {}, 0
                span = Span(from_ms, min(end_ms, from_ms + WINDOW_MS))
                batch.setdefault(index, []).append(span)
                batch_ms += sum_durations_ms([span])
    if batch:
        yield batch


_END_MARGIN_MS = 60
_LAST_SYLLABLE_MS = 300
_DIGITAL_SILENCE = SILENCE_POWER / 100


def find_cuts(
    track: StoredTrack, spans: Sequence[Span], caller: Sequence[Span], duration_ms: int
) -> set[int]:
    """Return the offsets where the agent's speech was cut off, excluding the end of the recording."""
    ended = [span for span in spans if span.end_ms < duration_ms - _END_MARGIN_MS]
    cuts_ms = find_truncated_ends(track, [Span(max(start, end - WINDOW_MS), end) for start, end in ended], ())
    # A cut between syllables is not abrupt. Detect it by digital silence, if this voice normally decays.
    interrupted = {end for _, end in ended if find_overlapping(caller, end - MIN_CONTINUED_SPEECH_MS, end)}
    silenced = {end for _, end in ended if _ends_in_digital_silence(track, end)}
    if 4 * len(silenced - interrupted) < len(ended) - len(interrupted):
        cuts_ms |= silenced & interrupted
    return cuts_ms


def _ends_in_digital_silence(track: StoredTrack, end_ms: int) -> bool:
    last, syllable = (track.slice_ms(end_ms - ms, end_ms).power for ms in (40, _LAST_SYLLABLE_MS))
    return (
        last > syllable * db_to_power(-35)
        and track.slice_ms(end_ms + 40, end_ms + 100).power < _DIGITAL_SILENCE
    )


def build_replies(
    prompts: Sequence[Turn],
    track: StoredTrack,
    spans: Sequence[Span],
    cuts_ms: Collection[int],
    duration_ms: int,
) -> list[Turn]:
    replies = build_agent_turns(spans, prompts, PlayoutLog(), cuts_ms)
    for reply in replies:
        start_ms, end_ms = reply.span
        # Limit the analyzed audio: a turn that contains a hold can last an hour.
        until_ms = min(end_ms, start_ms + WINDOW_MS)
        opening = {"end_ms": until_ms, "spans": clip_spans(spans, (start_ms, until_ms))}
        opening_cuts = {"cuts_ms": [ms for ms in reply.cuts_ms if ms <= until_ms]}
        reply.sound = measure_audio_quality(track, reply.model_copy(update=opening | opening_cuts), None)
        if until_ms < end_ms:
            reply.sound.end_drop_db = None
        if reply.stop_ms is not None and end_ms > duration_ms - PAUSE_MS and end_ms not in cuts_ms:
            reply.stop_is_doubtful = True
    add_voice_profiles(track, replies)
    return replies


def add_uncertainties(
    turns: Sequence[Turn], caller_ms: Mapping[int, int], agent_ms: Mapping[int, int]
) -> None:
    """Combine the two boundaries' uncertainties into those of each latency and stop time."""

    def combine_uncertainties(metric_ms: float | None, until_ms: int) -> int | None:
        if metric_ms is None:
            return None
        return round(hypot(caller_ms.get(until_ms - round(metric_ms), 0), agent_ms.get(until_ms, 0))) or None

    for turn in turns:
        turn.latency_doubt_ms = combine_uncertainties(turn.latency_ms, turn.span[0])
        turn.stop_doubt_ms = combine_uncertainties(turn.stop_ms, turn.span[1])


def find_garbled_audio(track: StoredTrack, spans: Sequence[Span], duration_ms: int) -> Iterator[Finding]:
    """Yield only the first finding, as on a live call."""
    for core, _ in split_windows(duration_ms):
        for finding in detect_format_errors(
            track.slice_ms(*core), shift_spans(clip_spans(spans, core), -core.start_ms)
        ):
            yield finding.model_copy(update={"at_ms": core.start_ms + (finding.at_ms or 0)})
            return


_QUESTION_MS = 8000


@dataclass
class TurnBuilder:
    """`tracks` and `speech` are ordered caller, then agent."""

    tracks: list[StoredTrack]
    speech: list[list[Span]]
    duration_ms: int
    transcript: Sequence[Turn]
    recognizer: RecognizerConfig | None
    language: str
    progress: Callable[[float], None]
    notes: list[str] = field(default_factory=list)
    _transcribed_ms: int = 0
    _provisional_replies: list[Turn] = field(default_factory=list)
    """The agent's replies on the assumption that no caller turn is a backchannel."""

    def transcribe_caller(self) -> list[Turn]:
        """Return the caller's turns. Provisional agent turns share the ASR batches, for speed."""
        prompts = build_caller_turns(*self.speech)
        self._provisional_replies = build_agent_turns(self.speech[1], prompts, PlayoutLog(), ())
        self._transcribe_turns(sorted([*prompts, *self._provisional_replies], key=lambda turn: turn.span[0]))
        return [prompt for prompt in prompts if prompt.text != ""]

    def is_swapped(self, prompts: Sequence[Turn]) -> bool:
        """Whether the transcript attributes the caller channel's speech to the agent."""
        if self.recognizer:
            caller_match, agent_match = (
                compute_word_match(prompts, self._get_exported_turns(speaker))
                for speaker in ("caller", "agent")
            )
            return (
                agent_match > max(0.5, 2 * caller_match)
                and sum(len(turn.text or "") for turn in prompts) > 30
            )
        transcript_spans = get_transcript_spans(self.transcript, self._merge_all_speech())
        return all(
            compute_coverage(spans, transcript_spans[1 - side]) > 0.8
            and compute_coverage(spans, transcript_spans[side]) < 0.4
            for side, spans in enumerate(self.speech)
        )

    def build_turns(self, prompts: list[Turn]) -> list[Turn]:
        caller, agent = self.speech
        self._apply_transcript_text(prompts, "caller")
        cuts_ms = find_cuts(self.tracks[1], agent, caller, self.duration_ms)
        mark_backchannels(
            prompts, agent, lambda span: span.end_ms in cuts_ms and not self._is_question(span), self.language
        )
        for step, prompt in enumerate(prompts):
            prompt.step = step
        replies = build_replies(prompts, self.tracks[1], agent, cuts_ms, self.duration_ms)
        self._transcribe_turns([reply for reply in replies if not self._reuse_provisional_text(reply)])
        self._apply_transcript_text(replies, "agent")
        for reply in replies:
            add_sentences(reply, self.language)
        turns = sorted([*prompts, *replies], key=lambda turn: turn.span[0])
        accept_bilingual_opening(turns)
        return turns

    def _reuse_provisional_text(self, reply: Turn) -> bool:
        """If `reply` consists exactly of provisional replies, reuse their text and return True."""
        first, last = (
            bisect_left(self._provisional_replies, ms, key=lambda turn: turn.span[0]) for ms in reply.span
        )
        phrases = self._provisional_replies[first:last]
        if is_exact_match := [span for phrase in phrases for span in phrase.spans] == reply.spans:
            reply.text = join_texts([phrase.text for phrase in phrases], self.language)
            reply.recognition = select_worst_recognition(phrase.recognition for phrase in phrases)
        return is_exact_match

    def _is_question(self, span: Span) -> bool:
        """Whether the span ends a question. Some voices end every sentence abruptly, like a cut."""
        ending = self.tracks[1].slice_ms(max(span.start_ms, span.end_ms - _QUESTION_MS), span.end_ms)
        return bool(
            self.recognizer and (transcribe_clip(self.recognizer, ending, self.language) or "").endswith("?")
        )

    def _transcribe_turns(self, turns: Sequence[Turn]) -> None:
        def report_progress(ms: int) -> None:
            self._transcribed_ms += ms
            self.progress(min(1, self._transcribed_ms / sum(map(sum_durations_ms, self.speech))))

        if self.recognizer:
            transcribe_turns(
                turns,
                dict(zip(SPEAKERS, self.tracks, strict=True)),
                self.recognizer,
                self.language,
                report_progress,
            )

    def _apply_transcript_text(self, turns: Sequence[Turn], speaker: str) -> None:
        if not (turns and (exported := self._get_exported_turns(speaker))):
            return
        if not self.recognizer:
            align_text_by_times(turns, self.transcript, self._merge_all_speech())
            if all(turn.text is None for turn in turns):
                self.notes.append(
                    f"the transcript's words for the {speaker} have no times that fit the audio"
                )
        elif compute_word_match(turns, exported) >= MIN_WORD_MATCH:
            align_text_by_words(turns, exported)
        else:
            self.notes.append(
                f"the transcript is not what the {speaker} was heard to say, so it was not used"
            )

    def _get_exported_turns(self, speaker: str) -> list[Turn]:
        return [turn for turn in self.transcript if turn.speaker == speaker]

    def _merge_all_speech(self) -> list[Span]:
        return merge_spans([*self.speech[0], *self.speech[1]], 0)
