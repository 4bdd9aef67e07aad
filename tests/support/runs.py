"""Call and run records for tests of comparisons."""

from datetime import UTC, datetime
from itertools import count

from rig.analysis.alignment import summarize_run
from rig.analysis.compare import build_comparison
from rig.record import Call, Ending, Run, Score, Turn

NOW = datetime(2027, 1, 4, tzinfo=UTC)
_id_counter = count()


def create_call(scenario="a", verdict="pass", score=None, *, says=(), latencies=(), rubric="rules", **fields):
    """`says` alternates between caller and agent. Each of `latencies` adds a reply."""
    turns = [Turn(speaker=("caller", "agent")[index % 2], text=text) for index, text in enumerate(says)]
    turns += [Turn(speaker="agent", step=step, latency_ms=ms) for step, ms in enumerate(latencies)]
    defaults = {
        "id": f"call-{next(_id_counter)}",
        "scenario_hash": "same",
        "started_at": NOW,
        "ended": Ending(by="caller", reason="script_done"),
        "turns": turns,
        "score": None if score is None else Score(rubric=rubric, rubric_hash=rubric, composite=score),
    }
    return Call(scenario=scenario, verdict=verdict, **(defaults | fields))


def create_repeats(scenario, passed, failed, **fields):
    verdicts = ["pass"] * passed + ["fail"] * failed
    return [
        create_call(scenario, verdict, repeat=repeat, **fields) for repeat, verdict in enumerate(verdicts)
    ]


def create_run(calls, **fields):
    defaults = {"id": f"run-{next(_id_counter)}", "status": "finished", "transport": "twilio"}
    return Run(suite="s", agent="bot", seed=0, started_at=NOW, calls=calls, **(defaults | fields))


def compare_sides(*sides):
    """Each side is a run, or its calls."""
    return build_comparison(
        [summarize_run(side if isinstance(side, Run) else create_run(side)) for side in sides]
    )
