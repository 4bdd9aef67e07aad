import pytest

from rig.analysis.divergence import compute_similarity, divergence_of
from rig.record import Ending, ToolCall, Turn
from tests.support.runs import create_call

DIALOG = ["A burger please", "Which drink would you like?", "A cola", "That is six dollars in all."]


def find_divergence(first, second):
    divergence, mirrored = divergence_of(first, second), divergence_of(second, first)
    assert (divergence and (divergence.turn, divergence.reason)) == (
        mirrored and (mirrored.turn, mirrored.reason)
    )
    return divergence and (divergence.turn, divergence.reason)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("a b c d", "a b c e", 2 / 4),
        ("a b", "b a", 0),
        ("Yes.", "yes", 1),
        ("Yes", "No", 0),
        ("Yes", "Yes please", 1 / 2),
        ("I'd like it", "I\u2019d like it!", 1),
        ("", "", 1),
        ("", "Hello there", 0),
    ],
)
def test_similarity_uses_bigrams_or_single_words(first, second, expected):
    assert compute_similarity(first, second) == expected


def test_wording_diverges_below_half_similarity():
    assert find_divergence(create_call(says=["hi", "a b c d"]), create_call(says=["hi", "a b c e"])) is None
    assert find_divergence(create_call(says=["hi", "a b c d"]), create_call(says=["hi", "a b c e f"])) == (
        1,
        "wording",
    )


def test_first_divergence_includes_both_calls():
    divergence = divergence_of(
        create_call(says=DIALOG), create_call(says=[DIALOG[0], "We are closed.", "Oh", "Bye"])
    )
    assert [compared_call.turns[divergence.turn].text for compared_call in divergence.calls] == [
        DIALOG[1],
        "We are closed.",
    ]


def test_untranscribed_turn_does_not_diverge():
    assert (
        find_divergence(create_call(says=DIALOG), create_call(says=[DIALOG[0], None, DIALOG[2], None]))
        is None
    )


def test_a_missing_reply_shows_as_another_speaker():
    mute = create_call(says=DIALOG)
    del mute.turns[1]
    assert find_divergence(create_call(says=DIALOG), mute) == (1, "speaker")


@pytest.mark.parametrize("position_fields", [{"turns_before": 3}, {"step": 1}, {"start_ms": 2500}, {}])
def test_tool_call_is_matched_to_reply_by_any_position_field(position_fields):
    turns = [
        Turn(speaker=turn.speaker, text=turn.text, step=index // 2, start_ms=index * 1000)
        for index, turn in enumerate(create_call(says=DIALOG).turns)
    ]
    with_tool = create_call(turns=turns, tool_calls=[ToolCall(name="order", **position_fields)])
    assert find_divergence(create_call(says=DIALOG), with_tool) == (3, "tools")


def test_tools_differ_by_name_and_arguments_and_not_by_order():
    def build_call(*tools):
        return create_call(
            says=DIALOG, tool_calls=[ToolCall(name=n, arguments=a, turns_before=1) for n, a in tools]
        )

    base = build_call(("menu", {"a": 1, "b": 2}), ("stock", {}))
    assert find_divergence(base, build_call(("stock", {}), ("menu", {"b": 2, "a": 1}))) is None
    assert find_divergence(base, build_call(("menu", {"a": 1, "b": 3}), ("stock", {}))) == (1, "tools")


def test_calls_diverge_when_only_one_ends():
    assert find_divergence(create_call(says=DIALOG), create_call(says=DIALOG[:2])) == (2, "ending")
    hangs_up = Ending(by="agent", reason="hang_up")
    assert find_divergence(create_call(says=DIALOG), create_call(says=DIALOG[:2], ended=hangs_up)) == (
        1,
        "ending",
    )
    assert (
        find_divergence(create_call(says=DIALOG, ended=hangs_up), create_call(says=DIALOG, ended=hangs_up))
        is None
    )
    assert find_divergence(
        create_call(says=DIALOG), create_call(ended=Ending(by="agent", reason="unreachable"))
    ) == (0, "ending")


def test_calls_diverge_when_transfers_differ():
    def build_transferred_call(target):
        return create_call(says=DIALOG, ended=Ending(by="agent", reason="transfer", target=target))

    assert find_divergence(create_call(says=DIALOG), build_transferred_call(None)) == (3, "transfer")
    assert find_divergence(build_transferred_call("sales"), build_transferred_call("billing")) == (
        3,
        "transfer",
    )
    assert find_divergence(build_transferred_call("sales"), build_transferred_call("sales")) is None
