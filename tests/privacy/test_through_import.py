import json

import pytest

from rig import BadInput, forget_calls, import_calls, judge_run
from tests.store.test_erasure import find_files_containing

SUITE = """
stubs:
  tools:
    charge:
      parameters:
        type: object
        required: [card_number, amount]
        properties: {card_number: {type: integer}, amount: {type: number}}
"""
GROUPS = ("4532", "0151", "1283", "0366")


def build_export(name, **arguments):
    turns = [{"speaker": "agent", "text": f"Hello, {name}. Your card number?"}]
    turns += [{"speaker": speaker, "text": group} for group in GROUPS for speaker in ("caller", "agent")]
    turns += [{"tool": "charge", "arguments": {"card_number": int("".join(GROUPS))} | arguments}]
    return json.dumps({"id": name[:1], "turns": turns})


def test_redaction_adds_no_finding_and_erased_call_is_not_reimported(write_suite, rig_home, monkeypatch):
    paths = (
        write_suite(build_export("zebulon", amount=5), "a.json"),
        write_suite(build_export("other"), "b.json"),
    )
    monkeypatch.chdir(paths[0].parent)
    run = import_calls(paths, suite=write_suite(SUITE)).run
    assert [[finding.kind for finding in call.findings] for call in run.calls] == [[], ["invalid_tool_call"]]
    assert find_files_containing(rig_home, "".join(GROUPS)) == []
    judge_run(run.id)

    assert len(forget_calls("z").copies) == 1

    assert import_calls(paths).run.calls == [] == find_files_containing(rig_home, "zebulon")
    assert [call.scenario for call in judge_run(run.id).calls] == ["o"]
    with pytest.raises(BadInput, match="forgotten"):
        judge_run(run.id, only=["z"])
