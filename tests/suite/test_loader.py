import json

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from rig.errors import BadInput
from rig.runner.plan import make_plan
from rig.suite.loader import load_suite
from rig.suite.reference import build_suite_schema

SUITE = """\
agent:
  url: ws://127.0.0.1:7860/ws
expect: [{latency_p95_ms: 1500}]
scenarios:
  - id: first
    turns:
      - say: Hello.
"""


def test_scalars_load_as_strings(write_suite):
    turns = "      - say: No\n      - dtmf: 0123\n      - say: 12.50\n      - say: null\n      - dtmf: 1#\n"
    steps = load_suite(write_suite(SUITE + turns)).suite.scenarios[0].turns
    assert [step.say or step.dtmf for step in steps[1:]] == ["No", "0123", "12.50", "null", "1#"]


def test_bom_and_crlf_are_accepted(write_suite):
    saved = b"\xef\xbb\xbf" + SUITE.replace("\n", "\r\n").encode()
    assert load_suite(write_suite(saved)).suite == load_suite(write_suite(SUITE)).suite


def test_settings_are_inherited_and_lists_are_merged(write_suite):
    text = "speed: 1.2\nvoice: john\ncontext: {a: 1, b: 2}\n" + SUITE
    text += "        speed: 0.8\n    context: {b: 3}\n    expect: {says: hi}\n    from: +1 (202) 555-0142\n"
    suite = load_suite(write_suite(text)).suite
    scenario = suite.resolve_scenario(suite.scenarios[0])
    assert (scenario.turns[0].speed, scenario.turns[0].voice) == (0.8, "john")
    assert (scenario.context, scenario.from_number) == ({"a": "1", "b": "3"}, "+12025550142")
    assert [expect.list_checks() for expect in scenario.expect] == [
        [("latency_p95_ms", 1500)],
        [("says", "hi")],
    ]


def test_anchors_and_merge_keys_are_resolved(write_suite):
    text = "x-slow: &slow {speed: 0.7, say: Hi}\n" + SUITE + "      - {<<: *slow, say: Bye}\n"
    step = load_suite(write_suite(text)).suite.scenarios[0].turns[1]
    assert (step.speed, step.say) == (0.7, "Bye")


def test_variables_are_substituted_and_masked(write_suite, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret/value")
    text = SUITE.replace("/ws", "/${TOKEN}") + "      - say: ${ABSENT:-fallback} $${TOKEN} $5\n"
    loaded = load_suite(write_suite(text))
    assert loaded.suite.agent.url.endswith("/s3cret/value")
    assert loaded.suite.scenarios[0].turns[1].say == "fallback ${TOKEN} $5"
    assert loaded.secrets.mask("a s3cret/value b s3cret%2Fvalue") == "a ${TOKEN} b ${TOKEN}"


def test_error_message_masks_a_secret_before_truncating(write_suite, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret" * 20)
    with pytest.raises(BadInput) as raised:
        load_suite(write_suite(SUITE + "seed: ${TOKEN}\n"))
    assert "${TOKEN}" in str(raised.value) and "s3cret" not in str(raised.value)


def test_literal_credentials_are_masked(write_suite):
    agent = "  url: ws://u:hunter22@127.0.0.1/ws?api_key=abcd1\n"
    agent += "  auth_token: tok-1\n  headers: {Authorization: Bearer xyz789}"
    loaded = load_suite(write_suite(SUITE.replace("  url: ws://127.0.0.1:7860/ws", agent)))
    assert loaded.secrets.mask("hunter22 abcd1 tok-1 xyz789") == " ".join(["REDACTED"] * 4)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("say:", "sya:", 7, "Did you mean 'say'"),
        ("scenarios:", "Scenarios:", 4, "Did you mean 'scenarios'"),
        ("latency_p95_ms", "latency_p95", 3, "Did you mean 'latency_p95_ms'"),
        ("1500", "1.5s", 3, "not a whole number"),
        ("1500", "-1", 3, "greater than or equal to 0"),
        ("/ws", "/ws\n  transport: twillio", 3, "Did you mean 'twilio'"),
        ("/ws", "/ws\n  greeting: requierd", 3, "Did you mean 'required'"),
        ("/ws", "/ws\n  transport: pcm\n  sample_rate: 1600", 4, "choices of sample_rate are 16000"),
        ("/ws", "/ws\n  url: ws://other", 3, "already on line 2"),
        ("/ws", "/${NOT_SET_ANYWHERE}", 2, "NOT_SET_ANYWHERE is not set"),
        ("ws://", "", 2, "not a URL"),
        ("  url", "\turl", 2, "tab"),
        ("Hello.", "Note: this", 7, "in straight quotes"),
        ("Hello.", "I want the #4", 7, "for a comment"),
        ("Hello.", "'...'", 7, "no words"),
        ("Hello.", "", 7, "blank"),
        ("say: Hello.", "Hello.", 7, "where `name: value` belongs"),
        ("say: Hello.", "dtmf: 12x", 7, "not a DTMF sequence"),
        ("say: Hello.", "audio: absent.wav", 7, "No such file"),
        ("Hello.", "Hello.\n        dtmf: 1", 7, "has say and dtmf"),
        ("Hello.", "Hello.\n        voice: kristn", 8, "Did you mean 'kristin'"),
        ("Hello.", "Hello.\n        expect: [{says: [a, b]}]", 8, "says_all or says_any"),
        ("Hello.", "Hello.\n        expect: [{matches: '(a'}]", 8, "(a"),
        ("Hello.", "Hello.\n    language: haw", 8, "no voice for the language"),
        ("Hello.", "Hello.\n    language: de\n    voice: john", 9, "speaks 'en'"),
        ("Hello.", "Hello.\n    noise: {backgrund: car}", 8, "Did you mean 'background'"),
        ("Hello.", "Hello.\n    matrix: {voice: [kristn]}", 8, "Did you mean 'kristin'"),
        ("Hello.", "Hello.\n    matrix: {snr_db: [5]}", 8, "without a background"),
        ("Hello.", "Hello.\n    expect: {calls_tool: order}", 8, "no stub named 'order'"),
        ("Hello.", "Hello.\nstubs: {tools: {a: {response: 1, latency: 5}}}", 8, "Did you mean 'latency_ms'"),
        ("Hello.", "Hello.\nstubs: {tools: {a: {response: 1, error_kind: hang}}}", 8, "but not when"),
        ("Hello.", "Hello.\n    faults: {error_rate: 1}", 8, "under a stub's name"),
        ("say: Hello.", "dtmf: 12 #", 7, "for a comment"),
        ("Hello.", "Hello.\nforbidden: refund, free", 8, "one phrase or several"),
        ("Hello.", "Hello.\nforbidden: [$1,200, free]", 8, "at its comma"),
        ("Hello.", "Hello.\n    expect: {says: Hello, Burger Line}", 8, "text with a comma"),
        ("Hello.", 'Hello.\n    expect: {never_matches: "\\bfree"}', 8, "single quotes"),
        ("/ws", "/ws\n  auth_token: $PATH", 3, "write ${PATH}"),
        ("Hello.", "Hello.\n    from: 5550142", 8, "E.164"),
        ("Hello.", "Hello.\n    before_call: absent.py:mint", 8, "could not load absent.py"),
        ("Hello.", "Hello.\n  - {id: first, turns: []}", 8, "two scenarios have the id"),
        ("expect: [{latency_p95_ms: 1500}]", "", 5, "checks nothing"),
    ],
)
def test_validation_error_names_line_and_cause(write_suite, old, new, line, message):
    path = write_suite(SUITE.replace(old, new))
    with pytest.raises(BadInput) as raised:
        make_plan(load_suite(path))
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a suite"),
        ("a: " + "[" * 500 + "]" * 500, "deep"),
        ("a: &a [*a]", "deep"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases"),
        ("#" * 11_000_000, "over 10 MB"),
        ((SUITE + "# café").encode("cp1252"), r":\d\d?: this is not UTF-8"),
    ],
    ids=["empty", "nested", "recursive", "aliases", "huge", "cp1252"],
)
def test_malformed_or_oversized_file_is_rejected(write_suite, text, message):
    with pytest.raises(BadInput, match=message):
        load_suite(write_suite(text))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.integers(0, len(SUITE)), st.integers(0, 6), st.text(":-[]{}#&*!|>'\"%@`?,\n\t a1$<", max_size=5))
def test_random_typo_loads_or_raises_bad_input(write_suite, offset, deleted_count, inserted):
    path = write_suite(SUITE[:offset] + inserted + SUITE[offset + deleted_count :])
    try:
        assert load_suite(path).suite.scenarios
    except BadInput as raised:
        assert str(raised).startswith(f"{path}:")


def test_json_schema_accepts_valid_suite_and_rejects_typo():
    def validate_text(text):
        jsonschema.validate(YAML(typ="safe").load(text), json.loads(json.dumps(build_suite_schema())))

    validate_text("seed: ${SEED}\n" + SUITE + "        expect: {says: 12}\n      - dtmf: 123\n")
    with pytest.raises(jsonschema.ValidationError):
        validate_text(SUITE.replace("say:", "sya:"))


def test_matrix_plans_one_call_per_cell_and_overrides_settings(write_suite):
    text = "noise: {background: car, snr_db: 30}\n" + SUITE
    text += "        noise: {snr_db: 25}\n"
    text += "    matrix: {voice: [john, kristin], snr_db: [20, 5], seed: [1, 2, 3]}\n"
    calls = make_plan(load_suite(write_suite(text)), repeat=2).calls
    last = calls[-1]
    assert (len(calls), last.variant, last.repeat) == (24, {"voice": "kristin", "seed": 3, "snr_db": 5}, 1)
    step = last.scenario.turns[0]
    assert (step.voice, step.noise.background, step.noise.snr_db, last.scenario.seed) == (
        "kristin",
        "car",
        5,
        3,
    )
    assert len({call.scenario_hash for call in calls}) == 1


def test_setting_unused_by_transport_adds_a_note(write_suite):
    plan = make_plan(load_suite(write_suite(SUITE.replace("/ws", "/ws\n  model: m\n  sample_rate: 16000"))))
    assert [note.rpartition(".")[0].rpartition(".")[2] for note in plan.notes] == ["model`", "sample_rate`"]


def test_literal_context_credential_is_masked_in_stored_text(write_suite):
    stored_text = load_suite(
        write_suite(f"context: {{apiKey: typed-secret, keyword: burger}}\n{SUITE}")
    ).stored_text
    assert stored_text.startswith("context: {apiKey: REDACTED, keyword: burger}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("context: {store: “Elm Street”}", "curly quotes"),
        ("forbidden: [“yes, sure”]", "curly quotes"),
        ("matchers: {a: [{never_matches: “refund”}]}", "curly quotes"),
        ("reply_timeout_ms: 2.000", "would be read as 2"),
        ("voice: ~nobody-at-all/a.onnx", "not a known user's home"),
        ("noise: {background: " + "a" * 300 + "}", "cannot be a file's path"),
        ('noise: {background: "a\\0.wav"}', "cannot be a file's path"),
        ("include: " + "a" * 300, "too long"),
        ("x-a: [&a " + "a" * 100_000 + ", *a" * 501 + "]", "50,000,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_or_unusable_value_is_rejected_at_its_line(write_suite, line, message):
    with pytest.raises(BadInput, match=f":8: .*{message}"):
        load_suite(write_suite(SUITE + line))


def test_curly_quotes_in_spoken_text_are_accepted(write_suite):
    assert load_suite(write_suite(SUITE + "      - say: “Yes, sure”\nforbidden: [“no”, “never”]"))


def test_merges_and_includes_count_towards_size_limits(write_suite, monkeypatch):
    monkeypatch.setattr("rig.suite.parser.MAX_VALUES", 1000)
    monkeypatch.setattr("rig.suite.includes.MAX_VALUES", 30)
    merges = "x-a: &a {b: c}\nx-d: {<<: [" + "{<<: [*a, *a, *a]}, " * 200 + "]}"
    write_suite("turns: [" + "{say: a}, " * 20 + "]", "more.yaml")
    for line, message in ((merges, "over 40 deep, 1,000 values"), ("include: more.yaml", "over 30 values")):
        with pytest.raises(BadInput, match=message):
            load_suite(write_suite(SUITE + line))
