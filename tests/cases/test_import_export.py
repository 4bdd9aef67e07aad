"""Import and export, in suite YAML and in Google's format."""

import copy
import json

import pytest
import yaml

from rig.cases.exporting import export_cases
from rig.cases.importing import import_cases
from rig.cases.listing import read_cases
from rig.errors import BadInput
from rig.outputs import check_output
from rig.suite.loader import load_suite

BRAND = "projects/p/locations/global/brands/b"


def build_resource(kind, name, **fields):
    return {"name": f"{BRAND}/evaluation{kind}/{name}", "displayName": name.title(), **fields}


ICE = {"modifierGroupId": "ice", "modifiers": [{"modifierId": "cubes", "modifierAction": {"name": "NO"}}]}
DRINK = {"modifierGroupId": "drink", "modifiers": [{"modifierId": "cola", "modifierGroups": [ICE]}]}
ORDER = {"items": [{"itemId": "combo", "quantity": 2, "modifierGroups": [DRINK]}]}
MATCHERS = [
    build_resource("Matchers", "cart", description="The cart.", orderResultMatcher={"expectedOrder": ORDER}),
    build_resource("Matchers", "price", agentUtteranceStringMatcher={"regex": r"\$\d+", "invert": True}),
    build_resource("Matchers", "thanks", agentUtteranceStringMatcher={"contains": "thank you"}),
    build_resource("Matchers", "rude", llmJudgementMatcher={"criteria": "It is rude.", "invert": True}),
]
NOON = build_resource(
    "Contexts", "noon", store="stores/1", daypartId="lunch", mockClientExecutions=[{"a": 1}]
)
TURNS = [{"userTextInput": "No", "exampleAgentResponse": "That is ${PATH}."}, {"userTextInput": "0123"}]
COMBO = build_resource(
    "Cases",
    "combo",
    evaluationMatchers=[matcher["name"] for matcher in MATCHERS[:3]],
    staticTextTurnCase={"textTurns": TURNS},
)
FREE = build_resource(
    "Cases",
    "free",
    evaluationMatchers=[MATCHERS[3]["name"]],
    dynamicTextTurnCase={"orderingInstruction": "Order a 🌯."},
)
DATASET = build_resource("Datasets", "lunch", evaluationContext=NOON["name"], evaluationCases=[COMBO])
ALL_RESOURCES = [DATASET, FREE, *MATCHERS, NOON]

SUITE = """\
agent: {url: ws://127.0.0.1:9}
noise: {preset: speakerphone, snr_db: 12}
forbidden: [free]
contexts: {noon: {store: "${STORE}", api_key: typed-out-key}}
context: [noon, {lane: 2}]
matchers:
  quick: [{says: hello}, {latency_p95_ms: 900}]
scenarios:
  # A combo.
  - id: big combo
    noise: {packet_loss: 0.1}
    turns:
      - say: A combo.   # plainly
        speed: 1.2
    expect: [quick, {says: combo, barge_in_stop_ms: 500}]
  - {id: keys, turns: [{dtmf: 0123}]}
"""


@pytest.fixture
def import_data(write_suite, tmp_path, monkeypatch):
    monkeypatch.setenv("STORE", "store-secret")

    def run_import(data, into="suite.yaml"):
        text = data if isinstance(data, str) else json.dumps(data, indent=1)
        return import_cases([write_suite(text, "dataset.yaml")], tmp_path / into)

    return run_import


def export_google(path, **options):
    return yaml.safe_load(export_cases(path, "google", **options).text)


def test_case_is_a_draft_until_all_matchers_are_imported(import_data, tmp_path):
    assert import_data([DATASET]).drafts == ["combo"]
    assert export_google(tmp_path / "suite.yaml") == [DATASET]
    assert import_data({"evaluationMatchers": MATCHERS[:2]}).completed == []
    assert read_cases(tmp_path / "suite.yaml").scenarios[0].draft == [MATCHERS[2]["name"]]
    assert import_data(MATCHERS[2]).completed == ["combo"]


def test_session_record_is_skipped(import_data):
    assert import_data([{"name": "brands/b/sessionRecords/s1"}, DATASET]).added == ["combo"]


def test_every_resource_kind_round_trips(import_data, tmp_path):
    changes = import_data(ALL_RESOURCES)
    assert "Kept for export, and not used: mockClientExecutions: noon" in changes.notes
    suite = load_suite(tmp_path / "suite.yaml", for_editing=True).suite
    combo, free = map(suite.resolve_scenario, suite.scenarios)
    assert [step.say for step in combo.turns] == ["No", "0123"]
    assert (combo.turns[0].example_response, combo.turns[0].expect) == ("That is ${PATH}.", [])
    assert (combo.context, combo.tags) == ({"store": "stores/1", "daypart": "lunch"}, ["lunch"])
    order, price, thanks = combo.expect
    assert str(order.order) == "2 x combo (drink: cola (ice: no cubes))"
    assert (price.never_matches, thanks.says) == (r"\$\d+", "thank you")
    assert (free.persona.goal, free.expect[0].judge_not) == ("Order a 🌯.", "It is rude.")
    assert export_google(tmp_path / "suite.yaml") == ALL_RESOURCES
    assert json.loads(export_cases(tmp_path / "suite.yaml", "google", as_json=True, part="cases").text) == [
        COMBO,
        FREE,
    ]
    reimport = import_data(yaml.safe_dump(ALL_RESOURCES))
    assert (reimport.unchanged, reimport.version) == (["combo", "free"], changes.version)


def test_google_export_notes_omissions_and_masks_secrets(import_data, write_suite):
    export = export_cases(write_suite(SUITE), "google")
    notes = "\n".join(export.notes)
    for omitted in (
        "noise",
        "speed",
        "latency_p95_ms",
        "barge_in_stop_ms",
        "lane",
        "${STORE}",
        "instruction: keys",
    ):
        assert omitted in notes
    assert export.scenarios == ["big combo"]
    for text in (export.text, export_cases(write_suite(SUITE)).text):
        assert "${STORE}" in text and "store-secret" not in text and "typed-out-key" not in text


def test_update_preserves_settings_that_the_format_lacks(import_data, write_suite):
    suite = write_suite(SUITE)
    exported = export_google(suite)
    assert import_data(exported).unchanged == ["big combo"] and suite.read_text() == SUITE

    reworded = json.dumps(exported).replace("A combo.", "Two combos.")
    assert import_data(reworded).updated == ["big combo"]
    assert suite.read_text() == SUITE.replace("say: A combo.", "say: Two combos.")

    import_data(reworded.replace('"contains": "combo"', '"contains": "combos"'))
    loaded = load_suite(suite).suite
    expected = [
        check
        for expect in loaded.resolve_scenario(loaded.scenarios[0]).expect
        for check in expect.list_checks()
    ]
    assert {("says", "combos"), ("latency_p95_ms", 900), ("barge_in_stop_ms", 500)} <= set(expected)
    assert ("says", "combo") not in expected


def test_yaml_export_resolves_identically_in_another_suite(import_data, write_suite):
    def resolve_scenarios(path):
        suite = load_suite(path, for_editing=True).suite
        # The resolved turns have the noise settings too, and are compared.
        return [
            suite.resolve_scenario(scenario).model_dump(exclude={"noise"}) for scenario in suite.scenarios
        ]

    text = SUITE.replace(", api_key: typed-out-key", "")
    suite = write_suite(text)
    exported = export_cases(suite).text
    assert import_data(exported, "other.yaml").added == ["big combo", "keys"]
    assert resolve_scenarios(suite.with_name("other.yaml")) == resolve_scenarios(suite)
    assert "  # A combo.\n  - id: big combo" in suite.with_name("other.yaml").read_text()
    assert len(import_data(exported).unchanged) == 2 and suite.read_text() == text
    assert import_data("- {id: keys, turns: [{dtmf: 45}]}").updated == ["keys"]
    assert suite.read_text() == text.replace("0123", "45")


def corrupt_dataset(mutate):
    dataset = copy.deepcopy(DATASET)
    mutate(dataset["evaluationCases"][0])
    return [dataset]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            corrupt_dataset(lambda case: case.pop("staticTextTurnCase")),
            r"dataset.yaml:7: .*either staticTextTurnCase",
        ),
        (
            corrupt_dataset(lambda case: case["staticTextTurnCase"]["textTurns"][1].clear()),
            ":21: `userTextInput` is missing",
        ),
        (
            corrupt_dataset(
                lambda case: case["staticTextTurnCase"]["textTurns"][1].update(userTextInput="…")
            ),
            ":7: .*no words",
        ),
        ([COMBO, COMBO | {"description": "Another."}], "'combo' is also at .*dataset.yaml:2"),
        ([COMBO, {"name": "sessionRecords/1"}], "no dataset, case, matcher or context"),
        ("scenarios:\n  - id: a\n    turns: [{sya: Hi}]", "dataset.yaml:3: .*Did you mean 'say'"),
        ("question,answer", "holds no cases"),
    ],
)
def test_invalid_import_names_its_line_and_writes_nothing(import_data, tmp_path, data, message):
    with pytest.raises(BadInput, match=message):
        import_data(data)
    assert not (tmp_path / "suite.yaml").exists()


def test_a_dataset_without_cases_can_be_imported(write_suite, tmp_path):
    empty = build_resource("Datasets", "lunch", description="None yet.", evaluationCases=[])
    assert not import_cases([write_suite(json.dumps([empty]), "empty.json")], tmp_path / "new.yaml").added


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("export_format", ["rig", "google"])
def test_export_may_replace_an_export_but_not_a_suite(write_suite, monkeypatch, export_format, as_json):
    monkeypatch.setenv("STORE", "store-secret")
    suite = write_suite(SUITE)
    export_path = write_suite(export_cases(suite, export_format, as_json=as_json).text, "export.yaml")
    monkeypatch.delenv("STORE")
    check_output(export_path, "case_export")
    for path in (suite, write_suite("scenarios: [", "broken.yaml"), write_suite(b"\xff", "binary.yaml")):
        with pytest.raises(BadInput, match="not an earlier export"):
            check_output(path, "case_export")
