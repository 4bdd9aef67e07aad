import json

import rig
from rig.judge.verdict import judge_call


def test_judge_exception_fails_only_that_call(tmp_path, monkeypatch):
    def judge_or_raise(call, *arguments, **options):
        if call.turns[0].text == "Boom":
            raise IndexError("a fault")
        return judge_call(call, *arguments, **options)

    monkeypatch.setattr("rig.runner.evaluator.judge_call", judge_or_raise)
    for text in ("Boom", "Hello"):
        turns = [
            {"speaker": "caller", "text": text, "start_ms": 0, "end_ms": 500},
            {"speaker": "agent", "text": "How can I help?", "start_ms": 900, "end_ms": 1900},
        ]
        (tmp_path / f"{text}.json").write_text(json.dumps({"turns": turns}))
    broken, valid = rig.import_calls(sorted(tmp_path.glob("*.json"))).run.calls
    assert (broken.verdict, valid.verdict) == ("error", "pass")
    assert "raised IndexError: a fault" in broken.findings[0].message
