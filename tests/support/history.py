"""Builds a run history in a store, as the runner does, from calls evaluated by the real judge."""

from datetime import UTC, datetime, timedelta
from itertools import count

from rig.analysis.changes import compute_changes
from rig.analysis.fingerprint import compute_fingerprint
from rig.analysis.gate import build_history_key, evaluate_gate
from rig.judge.scoring import compute_scenario_results
from rig.judge.verdict import judge_call
from rig.record import Call, Ending, Finding, Run, Turn, get_worst_verdict
from rig.record.turn import PhraseVerification
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import load_suite

SUITE = """
name: burgers
agent: {{url: "ws://127.0.0.1:1/ws"{agent}}}
forbidden: [guaranteed refund]
scenarios:
  - {{id: combo, turns: [say: A combo.], expect: [says: {says}, latency_max_ms: 1000]{combo}}}
  - {{id: salad, turns: [say: A salad.], expect: [says: drink, latency_max_ms: 1000]}}
"""
_REPLIES = {
    "pass": ("Which drink?", 500),
    "fail": ("Pardon?", 500),
    "slow": ("Which drink?", 2000),
    "forbidden": ("A drink, with a guaranteed refund.", 500),
    "inconclusive": ("A drink, with a guaranteed reef fund.", 500),
    "untranscribed": (None, 500),
    "untranscribed_slow": (None, 2000),
}
_minutes = count()


def build_judged_call(scenario, outcome="pass", scenario_hash="hash", **fields):
    """`outcome` is a key of _REPLIES, `error`, `unauthorized` or `unreachable`."""
    ended, turns, findings = Ending(by="caller", reason="script_done", at_ms=9000), [], []
    if outcome == "error":
        ended = Ending(by="rig", reason="not_placed")
        findings = [Finding(kind="rig_error", severity="error", message="it broke")]
    elif outcome == "unauthorized":
        ended = Ending(by="rig", reason="setup")
        findings = [Finding(kind="setup", severity="error", message="HTTP 401")]
    elif outcome == "unreachable":
        ended = Ending(by="agent", reason="unreachable")
        findings = [Finding(kind="unreachable", severity="fail", message="it refused")]
    else:
        text, latency_ms = _REPLIES[outcome]
        start_ms = 1000 + latency_ms
        reply_fields = {
            "text": text,
            "start_ms": start_ms,
            "end_ms": start_ms + 900,
            "latency_ms": latency_ms,
        }
        turns = [
            Turn(speaker="caller", text="A combo.", start_ms=0, end_ms=1000, step=0, spans=[(0, 1000)]),
            Turn(speaker="agent", step=0, spans=[(start_ms, start_ms + 900)], **reply_fields),
        ]
        if outcome == "inconclusive":
            query, span = ("guaranteed refund", "phrase", False), (start_ms, start_ms + 900)
            fields = {
                "hearings": [PhraseVerification.from_query(query, span, "in_doubt", clip="clip.wav")]
            } | fields
    defaults = {
        "id": "call",
        "scenario": scenario.id,
        "scenario_hash": scenario_hash,
        "started_at": datetime.now(UTC),
    }
    return judge_call(
        Call(**defaults | {"ended": ended, "turns": turns, "findings": findings} | fields), scenario
    )


class HistoryBuilder:
    def __init__(self, store, path):
        self.store, self.path = store, path
        self.write_suite()

    def write_suite(self, combo="", agent="", says="drink"):
        """Write the suite, with extra settings for the `combo` scenario or the agent."""
        self.path.write_text(
            SUITE.format(combo=combo and f", {combo}", agent=agent and f", {agent}", says=says)
        )
        self.source = load_suite(self.path)
        self.scenarios = {
            scenario.id: self.source.suite.resolve_scenario(scenario)
            for scenario in self.source.suite.scenarios
        }

    def add_run(self, combo="pass", salad="pass", status="finished", flac=None, **fields):
        """`combo` and `salad` are outcomes, such as "pass fail", or lists of keyword arguments for calls."""
        number, history_key = next(_minutes), build_history_key(self.source)
        started_at = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=number)
        defaults = {
            "suite": "burgers",
            "agent": history_key.agent,
            "transport": history_key.transport,
            "started_at": started_at,
        }
        defaults["fingerprint"] = compute_fingerprint(self.source, self.store.home)
        run = Run(id=f"20200101-{number:06}-ab12", seed=0, **defaults | fields)
        self.store.add_run(run, self.source.stored_text)
        for name, calls in (("combo", combo), ("salad", salad)):
            scenario = self.scenarios[name]
            for outcome in calls.split() if isinstance(calls, str) else calls:
                position, arguments = (
                    len(run.calls),
                    {"outcome": outcome} if isinstance(outcome, str) else outcome,
                )
                identity = {
                    "id": f"{run.id}-{position + 1}",
                    "scenario_hash": compute_scenario_hash(scenario, self.source),
                }
                call = build_judged_call(scenario, **identity, **arguments)
                run.calls.append(self.store.add_call(run.id, position, call, flac))
        if status != "running":
            run.status, run.ended_at = status, started_at
            run.scenarios = compute_scenario_results(
                run.calls, self.scenarios, is_finished=status == "finished"
            )
            run.verdict = get_worst_verdict(result.verdict for result in run.scenarios)
            run.changes = compute_changes(self.store, run, self.scenarios) if run.is_gated else None
            self.store.update_run(run)
        return run

    def evaluate_gate(self, mode="block", any_version=False, **filters):
        history_key = build_history_key(self.source, **filters)
        return evaluate_gate(self.store, self.source, mode, history_key, any_version=any_version)

    def get_combo_entry(self, **filters):
        return self.evaluate_gate(**filters).scenarios[0]
