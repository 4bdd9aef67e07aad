"""The table in docs/limits.md matches the limits in the code."""

import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
from pydantic import TypeAdapter, ValidationError

from rig.config.watch import WatchSettings
from rig.suite.fields import DtmfDigits, SpokenText
from rig.suite.scenario import Scenario

MB, MINUTE_MS = 10**6, 60_000


def read_limit(qualified_name, unit=1):
    return resolve_name(qualified_name) / unit


def test_documented_limits_match_the_code():
    scenario = Scenario.model_json_schema()["properties"]
    call_ms = scenario["max_call_ms"]
    rows = {
        "a suite, an included": [read_limit("rig.text.files:MAX_BYTES", MB)],
        "a YAML file": [
            read_limit("rig.suite.parser:MAX_DEPTH"),
            read_limit("rig.suite.parser:MAX_VALUES"),
            read_limit("rig.suite.parser:MAX_CHARACTERS"),
        ],
        "a suite with": [
            read_limit("rig.suite.includes:MAX_FILES"),
            read_limit("rig.suite.includes:MAX_VALUES"),
            read_limit("rig.suite.parser:MAX_CHARACTERS"),
        ],
        "`rig.toml`": [read_limit("rig.config:MAX_BYTES", 1000)],
        "a scenario": [scenario["turns"]["maxItems"], read_limit("rig.suite.noise:MAX_CELLS")],
        "a turn": [5000, 200],
        "a call": [call_ms["maximum"] / MINUTE_MS, call_ms["default"] / MINUTE_MS],
        "a run": [read_limit("rig.runner.plan:MAX_CALLS"), read_limit("rig.suite.schema:MAX_CONCURRENCY")],
        "a load test": [read_limit("rig.suite.schema:MAX_LOAD"), read_limit("rig.suite.schema:MAX_RATE")],
        "a sweep": [read_limit("rig.suite.schema:MAX_POINTS")],
        "a turn's audio": [read_limit("rig.audio.files:MAX_CLIP_S", 60)],
        "any audio": [read_limit("rig.audio.files:MAX_RATE"), read_limit("rig.audio.files:MIN_RATE")],
        "a recording": [read_limit("rig.production.audio.decoding:MAX_HOURS")],
        "a file of transcripts": [read_limit("rig.production.discovery:MAX_BYTES", MB)],
        "an imported": [
            read_limit("rig.production.transcript:MAX_ENTRIES"),
            read_limit("rig.production.transcript:MAX_TURN_CHARACTERS"),
        ],
        "a file of reports": [read_limit("rig.cases.reports:MAX_BYTES", MB)],
        "`quality.documents`": [read_limit("rig.quality.assessment:MAX_BYTES", MB)],
        "a prompt to lint": [
            read_limit("rig.lint.linter:MAX_PROMPT_CHARACTERS"),
            read_limit("rig.lint.linter:_MAX_SENTENCES"),
        ],
        "a run's archive": [
            read_limit("rig.store.archive:MAX_EXPANSION_RATIO"),
            read_limit("rig.store.archive:MAX_RECORD_BYTES", MB),
        ],
        "a websocket": [read_limit("rig.wire.websocket:MAX_MESSAGE_BYTES", MB)],
        "a SIP": [read_limit("rig.wire.sip.message:MAX_MESSAGE_BYTES")],
        "audio that": [read_limit("rig.call.session:MAX_BACKLOG_MS", MINUTE_MS)],
        "an answer": [read_limit("rig.wire.http:MAX_BODY_BYTES", MB)],
        "the agent's output": [read_limit("rig.workers.agent_process:MAX_LOG_BYTES", MB)],
        "a stub's request": [
            read_limit("rig.stubs.messages:MAX_BODY_BYTES", MB),
            read_limit("rig.stubs.messages:MAX_DEPTH"),
        ],
        "a stub's template": [read_limit("rig.stubs.templates:_MAX_CHARACTERS")],
        "one call's": [
            read_limit("rig.stubs.call_state:MAX_REQUESTS"),
            read_limit("rig.stubs.call_state:MAX_LOG_BYTES", MB),
        ],
        "a cart": [
            read_limit("rig.judge.checks.cart:MAX_ITEMS"),
            read_limit("rig.judge.checks.cart:MAX_DEPTH"),
        ],
        "a language model": [read_limit("rig.llm.endpoint:MAX_RESPONSE_BYTES", MB)],
        "a payload": [WatchSettings().max_payload_mb, read_limit("rig.watch.webhook:_MAX_QUEUE_SIZE")],
    }
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text(encoding="utf-8")
    table = re.findall(r"(?m)^\| (.*) \| (.*) \|$", page.partition("| At most |")[2].partition("\n\n")[0])
    for (subject, limit), (prefix, expected) in zip(table, rows.items(), strict=True):
        assert subject.startswith(prefix)
        assert [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", limit)] == expected, (
            subject
        )
    for field_type, max_length in zip((SpokenText, DtmfDigits), rows["a turn"], strict=True):
        assert TypeAdapter(field_type).validate_python("1" * max_length)
        with pytest.raises(ValidationError):
            TypeAdapter(field_type).validate_python("1" * (max_length + 1))
