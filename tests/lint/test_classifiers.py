"""The fitted classifiers, on sentences that they were not fitted on."""

import pytest

from rig.lint.linter import lint_text
from tests.lint.test_rules import FILLER


def lint_kinds(text):
    return [highlight.kind for highlight in lint_text(text).highlights]


def surround_with_filler(rule):
    return f"{FILLER}{rule}\n{FILLER.replace('Stand', 'Desk')}"


@pytest.mark.parametrize(
    ("kind", "faulty", "sound"),
    [
        ("vague", "Be lenient with loyal shoppers.", "Give members free postage."),
        (
            "buried",
            surround_with_filler("If a swimmer has stopped breathing, send for the lifeguard."),
            surround_with_filler("If a swimmer wants a towel, send them to the kiosk."),
        ),
        (
            "contradiction",
            "Towels are free.\nCharge $2 for a towel.",
            "Towels are free.\nLockers take a coin.",
        ),
        (
            "paraphrased",
            "Ask for their shoe size.\nFind out what size of shoe they wear.",
            "Ask for their shoe size.\nAsk which lane they want.",
        ),
    ],
    ids=lambda value: value[:13],
)
def test_classifier_reports_defect_but_not_control(kind, faulty, sound):
    assert kind in lint_kinds(faulty)
    assert kind not in lint_kinds(sound)


def test_three_paraphrases_are_reported():
    assert "paraphrased" in lint_kinds("Keep it brief.\nKeep your answers short.\nGive brief replies.")


def test_demands_with_unlisted_verbs_are_counted():
    assert lint_kinds("Dim the lights, mute the bell, bolt the door, feed the cat and wind the clock.") == [
        "many_demands"
    ]
    assert lint_kinds("Dim the lights and mute the bell.") == []
