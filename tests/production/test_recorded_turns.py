import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.audio.clip import Span, sum_durations_ms
from rig.production.audio.decoding import compute_coverage, merge_spans
from rig.production.audio.separation import assign_speakers
from rig.production.audio.turns import align_text_by_words, build_caller_turns, mark_backchannels
from rig.record import Turn

span_lists = st.lists(st.tuples(st.integers(0, 20_000), st.integers(1, 3000)), max_size=6).map(
    lambda pairs: merge_spans(Span(start, start + length) for start, length in pairs)
)


def build_turns(*texts):
    return [Turn(speaker="caller", text=text) for text in texts]


@pytest.mark.parametrize(
    ("text", "agent_end_ms", "broke_off", "kind"),
    [
        ("Mm-hmm.", 6000, False, "backchannel"),
        ("Stop.", 6000, False, "speech"),
        ("Yeah.", 2200, True, "backchannel"),
        ("Yeah.", 2200, False, "speech"),
        ("Yeah.", 1800, True, "speech"),
        (None, 6000, False, "backchannel"),
        (None, 2200, True, "speech"),
    ],
)
def test_acknowledgement_during_agent_turn_is_backchannel(text, agent_end_ms, broke_off, kind):
    turn = Turn(speaker="caller", text=text, start_ms=2000, end_ms=2300)
    mark_backchannels([turn], [Span(0, agent_end_ms)], lambda span: broke_off, "en")
    assert turn.kind == kind


def test_pause_ends_turn_only_if_long_or_agent_speaks():
    caller = [Span(0, 1000), Span(2500, 3000)]
    assert len(build_caller_turns(caller, [])) == 1
    assert len(build_caller_turns(caller, [Span(2300, 4000)])) == 1
    assert len(build_caller_turns(caller, [Span(1400, 2300)])) == 2
    assert len(build_caller_turns([Span(0, 1000), Span(6000, 6500)], [])) == 2


def test_transcript_words_align_to_measured_turns():
    measured = build_turns("my name is shivon", "um let me think about that", "it is 135 dollars", "yes")
    align_text_by_words(
        measured, build_turns("My name is Siobhan Ng.", "It is one thirty five dollars. Yes.")
    )
    assert [turn.text for turn in measured] == [
        "My name is Siobhan Ng.",
        "um let me think about that",
        "It is one thirty five dollars.",
        "Yes.",
    ]


@given(span_lists, span_lists, span_lists)
def test_mix_split_assigns_only_speech_and_all_covered_spans(speech, caller, agent):
    assigned = merge_spans([span for side in assign_speakers(speech, [caller, agent]) for span in side], 0)
    assert not assigned or compute_coverage(assigned, speech) == 1
    for span in speech:
        if compute_coverage([span], merge_spans([*caller, *agent], 0)) == 1:
            assert compute_coverage([span], assigned) * sum_durations_ms([span]) == pytest.approx(
                sum_durations_ms([span])
            )
