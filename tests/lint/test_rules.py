"""The rules level and prompt parsing."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.errors import BadInput
from rig.lint.linter import PromptLinter, lint_prompt, lint_text

FILLER = "".join(f"Stand {n} is in hall {n + 100} near gate {n + 200}.\n" for n in range(20))


def lint_kinds(text, tools=None):
    linter = PromptLinter(text, tools)
    linter.run_local_levels("rules")
    return [highlight.kind for highlight in linter.build_result().highlights]


@pytest.mark.parametrize(
    ("kind", "faulty", "sound"),
    [
        (
            "opposed",
            "Mention the late fee.\nNever mention the late fee.",
            "Mention the late fee.\nNever waive it.",
        ),
        ("opposed", "Quote the prices.\n\nNever:\n- Quote the prices", "Quote prices.\n\nAlways:\n- Smile"),
        (
            "weakened",
            "Always read the terms.\nIf they hurry, do not read the terms.",
            "If they ask, read the terms.\nIf they hurry, do not read the terms.",
        ),
        (
            "figures_differ",
            "# A\nKeep replies under 20 words.\n# B\nKeep replies under 50 words.",
            "- Gold: charge a fee of $20.\n- Silver: charge a fee of $50.",
        ),
        (
            "repeated",
            "Offer a receipt.\nAlways offer the caller a receipt.",
            "Offer a receipt.\nOffer a bag.",
        ),
        ("open_condition", "Waive fees as needed.", "Waive fees of up to $20 as needed."),
        ("no_standard", "Deal with complaints properly.", 'Never say "deal with it properly".'),
        ("no_amount", "Don't be too pushy.", "Say two things. Three is too many."),
        ("hedge", "You might want to offer a drink.", "The caller might want a drink."),
        ("open_list", "Ask for the name, date, etc.", "Ask for the name and date."),
        (
            "many_demands",
            "Greet them, ask why, offer help, take a note and say bye.",
            "Greet them and offer help.",
        ),
        ("many_parts", "Ask for make, model, year, price, colour and plate.", "We sell A, B, C, D, E and F."),
        (
            "many_conditions",
            "If it rains, unless it is May, close, but not when full.",
            "If it rains, close.",
        ),
        ("all_stressed", "NEVER guess. ALWAYS smile. NEVER rush. ALWAYS thank.", "NEVER guess. Smile."),
        (
            "buried",
            f"{FILLER}IMPORTANT: lock it.\n{FILLER.replace('Stand', 'Desk')}",
            f"IMPORTANT: lock it.\n{FILLER}",
        ),
        ("unspeakable", "Format your answers in Markdown.", "Do not use Markdown, bullet points or emoji."),
        ("unspeakable", "Give the URL of the help page.", "Send the URL by text message."),
        ("unspeakable", "Use emojis to seem friendly.", "Use plain prose, with no emojis."),
    ],
)
def test_check_reports_defect_but_not_control(kind, faulty, sound):
    assert lint_kinds(faulty) == [kind]
    assert lint_kinds(sound) == []


def test_unknown_tool_requires_suite_tool_list():
    prompt = "Call `place_ordr` with the `item_id`.\n\n## Tools\n- check_stock: what is left"
    assert lint_kinds(prompt, ["place_order"]) == ["unknown_tool"] * 2
    assert lint_kinds(prompt, ["place_ordr", "check_stock"]) == []
    assert "not checked" in lint_text(prompt, level="rules").notes[0]


@pytest.mark.parametrize(
    "snippet",
    [
        "Caller: Waive fees as needed.",
        "**Agent:** Waive fees as needed.",
        "## Examples\nMaria: Waive fees as needed.",
        "<example>\nWaive fees as needed.\n</example>",
        "```\nWaive fees as needed.\n```",
        "<!-- Waive fees as needed. -->",
        "Waive {{ fees as needed }} today.",
    ],
)
def test_examples_and_variables_are_ignored(snippet):
    assert lint_kinds(f"Greet the caller.\n\n{snippet}\n\n# More\nAsk for a name, etc.") == ["open_list"]


@pytest.mark.parametrize(
    "form", ["# Fees\n- {}\n", "<rules>\n<rule>{}</rule>\n</rules>", "[Fees]\nSmile. {} Wave."]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_highlight_offsets_exclude_byte_order_mark(tmp_path, form, ending):
    rule = "Waive the fee\n  as needed.".replace("\n", ending)
    text = "Greet them 👋.\n\n".replace("\n", ending) + form.replace("\n", ending).format(rule)
    (tmp_path / "prompt.md").write_bytes(text.encode("utf-8-sig"))
    (highlight,) = lint_prompt(tmp_path / "prompt.md", level="rules").highlights
    assert text[highlight.start : highlight.end] == highlight.text == rule
    assert highlight.line == 4
    assert text.splitlines()[3][highlight.column - 1 :].startswith("Waive")


def test_fully_fenced_prompt_is_linted():
    assert lint_kinds("```text\nWaive fees as needed.\n```\n") == ["open_condition"]


def test_missing_rules_are_reported_until_added():
    result = lint_text("Take the order.", level="rules")
    assert [rule.kind for rule in result.missing] == ["mishearing", "silence", "hand_off"]
    fixed_prompt = " ".join(rule.suggestion.split('"')[1] for rule in result.missing)
    assert lint_text(fixed_prompt, level="rules").missing == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        ("# Title\n{{ body }}", "no rule to read"),
        ("Be kind. " * 30_000, "over 250,000 characters"),
        ("Eres un asistente de voz para una pizzería. Saluda al cliente y toma el pedido.", "English"),
        ("あなたは電話の受付です。丁寧に話してください。", "English"),
        ("B\0e\0", "not plain text"),
    ],
    ids=lambda value: value[:12].encode("ascii", "replace").hex(),
)
def test_unreadable_prompt_is_rejected(text, cause):
    with pytest.raises(BadInput, match=cause):
        lint_text(text)


PIECES = [
    "Waive fees as needed",
    "Never",
    "# ",
    "- ",
    "\n",
    "\r\n",
    ". ",
    '"',
    "<a>",
    "</a>",
    "{{",
    "}}",
    "```",
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "(", ")", "*", ": ", "|", " ", "😀", "the", "1. "]), max_size=25))
def test_highlights_are_within_text_bounds(pieces):
    text = "Greet the caller as needed.\n" + "".join(pieces)
    lint = lint_text(text, level="rules")
    assert all(0 <= highlight.start < highlight.end <= len(text) for highlight in lint.highlights)
    assert all(0 <= score <= 1 for score in lint.axes.values())
