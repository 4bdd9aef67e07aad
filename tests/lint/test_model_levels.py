"""The lint levels that use a model, and the `rig lint` command."""

import json

import pytest
from typer.testing import CliRunner

from rig.cli.main import app
from rig.errors import BadInput, RigError
from rig.lint import linter
from rig.lint.linter import lint_text
from rig.llm import local_models
from rig.llm.local_models import classify_entailment, compute_surprisal
from tests.lint.test_rules import FILLER
from tests.support.fake_judge import serve_fake_judge
from tests.support.local_llm import get_local_llm_url

CLEAN_PROMPT = """\
You answer the phone for Corner Pizza, and take orders for pickup.

- Keep each reply to one or two sentences.
- Ask one question at a time.
- Do not use Markdown, lists or emoji.
- Ask for the pizza, then its size, then the caller's name.
- Read the order back, and place it once the caller agrees.
- Never invent a price.
- If you did not understand, ask the caller to say it again.
- If the caller is silent, ask once whether they are still there.
- If the caller asks for a person, transfer the call.
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIG_HOME", str(tmp_path / ".rig"))
    (tmp_path / "prompt.md").write_text(CLEAN_PROMPT + "- Waive fees as needed.\n")


def write_suite_file(tmp_path, **fields):
    (tmp_path / "suite.yaml").write_text(json.dumps({"agent": {"url": "ws://127.0.0.1:1/ws"}, **fields}))
    return tmp_path / "suite.yaml"


def test_clean_prompt_has_no_highlights():
    lint = lint_text(CLEAN_PROMPT)
    assert (lint.highlights, lint.missing, set(lint.axes.values())) == ([], [], {0})
    assert lint.levels == ["rules", "surprisal", "embeddings"]


def test_likely_word_has_lower_surprisal():
    usual, odd = (
        compute_surprisal(f"The United States of {word}")[-1].bits for word in ("America", "cheese")
    )
    assert usual < 4 < 12 < odd


@pytest.mark.parametrize(
    ("text", "kind", "level", "level_below"),
    [
        (
            "Mention the vineyard, its granite soil, the oak barrels, our loyalty card and Friday's tasting.",
            "dense",
            "surprisal",
            "rules",
        ),
        ("Offer a better price to some people.", "unspecific", "surprisal", "rules"),
        ("Cash on delivery is accepted.\nWe don't take cash.", "contradiction", "embeddings", "surprisal"),
        (
            "Ask if they have a coupon.\nCheck whether the caller has a discount code.",
            "paraphrased",
            "embeddings",
            "surprisal",
        ),
        (
            f"{FILLER}Never ask for a password.\n{FILLER.replace('Stand', 'Desk')}",
            "buried",
            "embeddings",
            "surprisal",
        ),
    ],
    ids=lambda value: value[:13],
)
def test_level_detects_defect_missed_by_lower_level(text, kind, level, level_below):
    assert (kind, level) in [
        (highlight.kind, highlight.level) for highlight in lint_text(text, level=level).highlights
    ]
    assert lint_text(text, level=level_below).highlights == []


@pytest.mark.parametrize(
    "text",
    [
        "Use complete, naturally flowing sentences.\nAvoid run-on sentences.",
        "Supervised extensions require a physician.\nProvisional extensions do not involve a physician.",
        "The code is on file. Do not ask for it.\nThe reason is new. Ask for it.",
        "We are open Monday to Friday.\nWe are closed on Saturday and Sunday.",
        "Never read out a URL. Offer to text the link.",
        "Do not guess a price.\nLook up each price in the menu.",
        "A small pizza costs 9 dollars.\nPickup is free.\nA large pizza costs 14 dollars.",
        "Standard delivery is free and takes five days. Express delivery costs $15 and takes two days.",
        "Dogs under 30 pounds cost $50. Dogs of 30 pounds or more cost $70.",
        "If they don't, tell them a final bill will arrive in May.\nSmile.\nNever estimate the final bill.",
        "Standard cars seat four people.\nVans seat seven people.",
    ],
)
def test_compatible_rules_are_not_conflicts(text):
    assert lint_text(text).axes["conflict"] == 0


def test_adjacent_rules_and_overlapping_days_can_conflict():
    assert lint_text("Never give refunds.\nRefund any unhappy caller.").axes["conflict"] > 0
    assert lint_text("We are open Monday to Friday.\nWe are closed on Friday.").axes["conflict"] > 0


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Never hand out samples.", "Give every visitor a free taste of the cheese."),
        ("Ice skates cannot be hired here.", "Offer rental skates to anyone who has none."),
    ],
)
def test_paraphrased_conflict_is_detected(one, other):
    assert lint_text(f"{one}\n{CLEAN_PROMPT}\n{other}").axes["conflict"] > 0


def test_entailment_result_is_independent_of_batch():
    same, contrary = ("A dog runs.", "An animal moves."), ("The shop is open all day.", "The shop is shut.")
    results = classify_entailment([same, contrary])
    assert results[0].follows > 2 and results[1].contradicts > 2
    assert local_models._load_entailment_model().classify_pairs([contrary])[0].contradicts == pytest.approx(
        results[1].contradicts, abs=0.01
    )


def test_steps_in_opposite_orders_conflict():
    rule = "Take the deposit before you book the technician.\n"
    assert lint_text(rule + "Book the technician first, then take the deposit.").axes["conflict"] > 0
    assert lint_text(rule + "Take the deposit first, then book the technician.").axes["conflict"] == 0


def test_rule_far_from_related_rules_is_scattered():
    related_rules = "# Refunds\nSend refunds to the original card.\nPay card refunds within five days.\n"
    distant_rule = "Confirm the card for the refund.\n"
    halls = f"# Halls\n{FILLER}"
    assert "scattered" in [
        highlight.kind for highlight in lint_text(related_rules + halls + distant_rule).highlights
    ]
    assert "scattered" not in [
        highlight.kind for highlight in lint_text(related_rules + distant_rule + halls).highlights
    ]


def test_judge_findings_without_valid_quote_are_dropped(tmp_path):
    def build_finding(axis, quote, other=""):
        return {"axis": axis, "quote": quote, "other_quote": other, "reason": "Why.", "suggestion": "How."}

    findings = [
        build_finding("conflict", "ask one question at a time", "Ask for the pizza, then its size"),
        build_finding("ambiguity", "Be helpful somehow."),
        build_finding("repetition", "Never invent a price.", "Never invent a price."),
        build_finding("ambiguity", "Give me whatever."),
    ]
    with serve_fake_judge(lambda _: {"findings": findings}) as (llm, requests):
        suite = write_suite_file(tmp_path, llm=llm)
        assert "judge" not in lint_text(CLEAN_PROMPT, suite=suite, level="embeddings").levels and not requests
        lint = lint_text(CLEAN_PROMPT + "\nCaller: Give me whatever.", suite=suite)
    (highlight,) = lint.highlights
    assert (highlight.level, highlight.other.text) == ("judge", "Ask one question at a time.")
    assert "3 of the judge's 4" in lint.notes[0]


def test_non_english_prompt_runs_only_judge_level(tmp_path):
    with serve_fake_judge(lambda _: {"findings": []}) as (llm, _):
        lint = lint_text("Eres el asistente de una pizzería.", suite=write_suite_file(tmp_path, llm=llm))
    assert (lint.levels, lint.missing) == (["judge"], [])


@pytest.mark.parametrize("answer", ["Looks fine!", (500, "down")])
def test_judge_failure_raises_error(tmp_path, answer):
    with serve_fake_judge(lambda _: answer) as (llm, _), pytest.raises(RigError, match="judge's model"):
        lint_text(CLEAN_PROMPT, suite=write_suite_file(tmp_path, llm=llm))
    with pytest.raises(BadInput, match="needs a model"):
        lint_text(CLEAN_PROMPT, level="judge")


def test_local_server_response_matches_schema(tmp_path, monkeypatch):
    # A small model fills the list to its limit, which takes minutes on one core.
    monkeypatch.setitem(linter._RESPONSE_SCHEMA["properties"]["findings"], "maxItems", 1)
    suite = write_suite_file(tmp_path, llm={"base_url": get_local_llm_url(), "timeout_ms": 600_000})
    assert "judge" in lint_text("Be brief. Explain everything at length.", suite=suite).levels


def test_command_prints_location_and_fails_over_threshold():
    def run_lint(*options):
        return CliRunner().invoke(app, ["lint", "prompt.md", "--level", "rules", *options])

    result = run_lint()
    assert result.exit_code == 0
    assert "prompt.md:12:3: ambiguity:" in result.stdout and "Levels run: rules. Not run:" in result.stdout
    assert [run_lint("--fail-over", limit).exit_code for limit in ("0.1", "0.5", "50", "nan")] == [1, 0, 2, 2]
    assert run_lint("--json", "prompt.md").exit_code == 2
    (highlight,) = json.loads(run_lint("--json", "-").stdout)["highlights"]
    assert (highlight["axis"], highlight["start"]) == ("ambiguity", len(CLEAN_PROMPT) + 2)
