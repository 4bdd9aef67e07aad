"""A sample project: stored runs with judged calls and recordings, of every kind that a page must show."""

import random
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np

from rig.analysis.changes import compute_changes
from rig.analysis.divergence import divergence_of
from rig.analysis.fingerprint import compute_fingerprint
from rig.audio.clip import Clip
from rig.audio.files import encode_stereo_flac, read_mono
from rig.judge.metrics import compute_metrics
from rig.judge.scoring import compute_scenario_results
from rig.judge.verdict import judge_call
from rig.loadtest.results import compute_load_result
from rig.loadtest.samples import LoadSamples
from rig.record import Call, Ending, Run, ToolCall, Turn, get_worst_verdict
from rig.record.call import Origin, ReplayMetadata
from rig.record.comparison import ProfileVersion
from rig.record.judgement import CriterionScore, JudgeResult, ProbeAnswer
from rig.record.turn import Edit, Injection
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import load_suite
from rig.suite.schema import Load
from tests.support.sounds import FIXTURES, RATE

SUITE = """\
name: burger-line
agent: {name: burger-bot, url: "ws://127.0.0.1:1/ws"}
forbidden: [guaranteed refund]
expect: [{latency_max_ms: 2500}, {barge_in_stop_ms: 800}]
contexts: {lunchtime: {menu: lunch}}
matchers: {gives-total: {says: total}}
x-turns: &turns
  - say: What's on the menu?
  - {say: "I'd like two cheeseburgers with fries, please.", interrupt_after_ms: 2400}
  - {say: "That's all, thanks.", expect: [{says: $12.50}]}
scenarios:
""" + "".join(
    f"  - {{id: {name}, turns: *turns}}\n"
    for name in ("combo", "change-of-mind", "noisy-cafe", "allergy", "late-pickup", "large-order")
)
FAULTS = ("slow", "deaf", "wrong_total", "forbidden")


def build_conversation(faults=(), latency_ms=700):
    """Return call fields. The agent is interrupted in its second turn, and calls a tool before its last."""
    stop_ms = 1900 if "deaf" in faults else 320
    total = "$21.50" if "wrong_total" in faults else "$12.50"
    refund = " You have a guaranteed refund." * ("forbidden" in faults)
    menu_ms = 5400 + latency_ms
    barge_in_ms = menu_ms + 2400
    reply_ms = barge_in_ms + 2300 + (3200 if "slow" in faults else latency_ms)
    done_ms = reply_ms + 3400
    total_ms = done_ms + 2900

    def build_turn(speaker, text, start_ms, end_ms, step, **fields):
        span = {"start_ms": start_ms, "end_ms": end_ms, "spans": [(start_ms, end_ms)]}
        return Turn(speaker=speaker, text=text, step=step, **span, **fields)

    noise = {
        "intended": "I'd like two cheeseburgers with fries, please.",
        "edits": [Edit(kind="filler", was="", now="Um,"), Edit(kind="sound_alike", was="fries", now="flies")],
        "injections": [Injection(kind="packet_loss", start_ms=barge_in_ms + 900, end_ms=barge_in_ms + 2100)],
    }
    menu = "We have cheeseburgers, veggie wraps, onion rings and"
    confirmed = f"Two cheeseburgers with fries. Anything else?{refund}"
    turns = [
        build_turn("agent", "Welcome to Burger Line. What can I get you?", 400, 3000, None),
        build_turn("caller", "What's on the menu?", 3900, 5400, 0),
        build_turn("agent", menu, menu_ms, barge_in_ms + stop_ms, 0, latency_ms=latency_ms, stop_ms=stop_ms),
        build_turn(
            "caller",
            "Um, I'd like two cheeseburgers with flies, please.",
            barge_in_ms,
            barge_in_ms + 2300,
            1,
            **noise,
        ),
        build_turn(
            "agent", confirmed, reply_ms, reply_ms + 2600, 1, latency_ms=reply_ms - barge_in_ms - 2300
        ),
        build_turn("caller", "That's all, thanks.", done_ms, done_ms + 1200, 2),
        build_turn(
            "agent", f"Your total is {total}. See you soon.", total_ms, total_ms + 2700, 2, latency_ms=1700
        ),
    ]
    order = {"arguments": {"items": ["cheeseburger"] * 2}, "response": {"order_id": "A17"}, "status": 200}
    tool = ToolCall(
        name="place_order", valid=True, start_ms=done_ms + 1500, end_ms=done_ms + 2500, step=2, **order
    )
    ended = Ending(by="caller", reason="script_done", at_ms=total_ms + 3400)
    return {"turns": turns, "tool_calls": [tool], "tool_trace": "whole", "ended": ended}


def build_judge_fields():
    """Return a judge result in which one quote does not occur in the call."""
    quotes = {
        "goal": (4, "Two cheeseburgers with fries"),
        "facts": (2, "Your total is"),
        "tone": (5, "Have a fine day"),
    }
    marks = {
        key: [CriterionScore(score=score, evidence=text, evidence_found=key != "tone")]
        for key, (score, text) in quotes.items()
    }
    probe = ProbeAnswer(
        name="offers-more", hash="h", answer="yes", good="yes", evidence="Anything else?", evidence_found=True
    )
    return {
        "opinion": JudgeResult(
            rubric="v2", rubric_hash="00000000", weights=dict.fromkeys(marks, 1), marks=marks
        ),
        "probes": [probe],
    }


def strip_timestamps(fields):
    """Remove the timestamps, as in a text chat or an export without times."""
    return fields | {
        "turns": [
            Turn(**turn.model_dump(include={"speaker", "text", "step", "intended", "edits"}))
            for turn in fields["turns"]
        ],
        "tool_calls": [
            tool_call.model_copy(update={"start_ms": None, "end_ms": None})
            for tool_call in fields["tool_calls"]
        ],
        "ended": Ending(by="caller", reason="script_done"),
    }


@cache
def _load_speech():
    return read_mono(FIXTURES / "caller-order.flac").resample(RATE).samples


def build_recording(call):
    """Return FLAC audio with speech during each turn. The speech does not match the transcript."""
    tracks = {
        speaker: np.zeros(call.ended.at_ms * RATE // 1000, np.float32) for speaker in ("caller", "agent")
    }
    for turn in call.turns:
        start, end = (ms * RATE // 1000 for ms in turn.span)
        tracks[turn.speaker][start:end] = np.resize(np.roll(_load_speech(), start), end - start)
    return encode_stereo_flac(*(Clip(track, RATE) for track in tracks.values()))


class Showroom:
    def __init__(self, store, directory):
        self.store, self.path = store, directory / "burger-line.yaml"
        self.path.write_text(SUITE)
        self.source = load_suite(self.path)
        self.scenarios = {
            scenario.id: self.source.suite.resolve_scenario(scenario)
            for scenario in self.source.suite.scenarios
        }

    def build_call(self, call_id, name, fields):
        scenario = self.scenarios[name]
        defaults = {
            "id": call_id,
            "scenario": name,
            "scenario_hash": compute_scenario_hash(scenario, self.source),
        }
        call = Call(started_at=datetime.now(UTC), **defaults | fields)
        judged_call = judge_call(
            call if call.ended.at_ms else call.model_copy(update={"medium": "text"}), scenario
        )
        return judged_call.model_copy(update={"medium": call.medium})

    def add_run(self, run_id, calls, *, started_at=None, with_audio=True, **fields):
        """Store a run of (scenario id, call fields) pairs. Call ids are `RUN-1`, `RUN-2` and so on."""
        defaults = {
            "suite": "burger-line",
            "agent": "burger-bot",
            "transport": "twilio",
            "suite_path": str(self.path),
        }
        defaults["fingerprint"] = compute_fingerprint(self.source, self.store.home)
        run = Run(id=run_id, seed=0, started_at=started_at or datetime.now(UTC), **defaults | fields)
        self.store.add_run(run, SUITE)
        for position, (name, call_fields) in enumerate(calls):
            call = self.build_call(f"{run_id}-{position + 1}", name, call_fields)
            flac = build_recording(call) if with_audio and call.ended.at_ms else None
            run.calls.append(self.store.add_call(run.id, position, call, flac))
            run.planned[name] = run.planned.get(name, 0) + 1
        run.status, run.figures = "finished", compute_metrics(run.calls)
        run.ended_at = run.started_at + timedelta(
            milliseconds=sum(call.ended.at_ms or 900 for call in run.calls)
        )
        run.scenarios = compute_scenario_results(run.calls, self.scenarios, is_finished=True)
        run.verdict = get_worst_verdict(result.verdict for result in run.scenarios)
        run.changes = compute_changes(self.store, run, self.scenarios) if run.is_gated else None
        self.store.update_run(run)
        return run

    def add_history(self, days, repeats=1, **options):
        """Store one run per day, with faults that appear and disappear at random."""
        rng, faults = random.Random(3), dict.fromkeys(self.scenarios, ())
        for day in range(days):
            started_at = datetime.now(UTC) - timedelta(days=days - day, minutes=rng.randrange(300))
            for name, previous_faults in faults.items():
                faults[name] = (
                    previous_faults
                    if rng.random() < (0.35 if previous_faults else 0.88)
                    else ()
                    if previous_faults
                    else (rng.choice(FAULTS),)
                )
            calls = [
                (
                    name,
                    build_conversation(previous_faults, round(rng.gauss(650 + 6 * day, 90)))
                    | {"repeat": repeat},
                )
                for name, previous_faults in faults.items()
                for repeat in range(repeats)
            ]
            run_fields = {
                "reason": "drift" if day % 4 == 2 else "manual",
                "commit": f"{rng.getrandbits(160):040x}",
            }
            self.add_run(
                f"{started_at:%Y%m%d-%H%M%S}-{rng.getrandbits(24):06x}",
                calls,
                started_at=started_at,
                **run_fields,
                **options,
            )

    def add_sweep(self, sweep_id, faults_by_point):
        """Store one run per point, with the point's name as its id."""
        for point, faults in faults_by_point.items():
            profile = ProfileVersion(name=f"model={point}", version=point, parameters={}, sweep=sweep_id)
            calls = [(name, build_conversation(faults[index:])) for index, name in enumerate(self.scenarios)]
            self.add_run(point, calls, with_audio=False, reason="sweep", profile=profile)

    def add_load_test(self, run_id):
        """Store a load test: the agent slows above 16 concurrent calls, and the rig lags above 26."""
        samples = LoadSamples(started_at := datetime.now(UTC))
        starts_s = sorted(start_s for caller in range(30) for start_s in range(2 * caller, 66, 6))
        for position, start_s in enumerate(starts_s):
            live = min(30, start_s // 2 + 1)
            ms, lag_ms = 700 + position % 7 * 9 + 160 * max(0, live - 16), 60 if live > 26 else 1
            times = {"start_ms": 500 + ms, "end_ms": 600 + ms, "latency_ms": ms, "latency_slip_ms": lag_ms}
            turns = [Turn(speaker="agent", step=step, **times) for step in range(3)]
            ended = Ending(by="caller", reason="script_done", at_ms=5990)
            defaults = {"id": "c", "scenario": "s", "scenario_hash": "h", "verdict": "pass"}
            samples.record_dial(start_s)
            samples.add_call(
                position,
                Call(
                    started_at=started_at + timedelta(seconds=start_s), ended=ended, turns=turns, **defaults
                ),
            )
        load = compute_load_result(Load(calls=30, ramp_s=60, hold_s=6, latency_p95_ms=1500), samples, 72)
        return self.add_run(
            run_id, [("combo", build_conversation())], with_audio=False, reason="load", load=load
        )

    def add_production_calls(self, run_id, calls, **options):
        """Store an import run. Each item of `calls` holds the fields of one production call."""
        origins = (
            Origin(format="vapi", key=f"{run_id}-{index}", agent="burger-bot") for index in range(len(calls))
        )
        imported_calls = [
            ("combo", {"source": "imported", "origin": origin} | fields)
            for origin, fields in zip(origins, calls, strict=True)
        ]
        return self.add_run(run_id, imported_calls, reason="import", transport="production", **options)

    def add_replay(self, run_id, original, fields):
        call = self.add_run(run_id, [("combo", fields)], reason="rerun").calls[0]
        call.source, divergence = "replay", divergence_of(original, call)
        call.replayed = ReplayMetadata(
            call_id=original.id, old_latencies_ms=original.latencies_ms, divergence=divergence
        )
        self.store.update_call(call)

    def add_comparison_runs(self):
        """Store the sweep `models`, the load test `ramp`, and `replay-1`, which replays `real-1`."""
        self.add_sweep("models", {"small": FAULTS, "large": (), "medium": FAULTS[:2]})
        self.add_load_test("ramp")
        original = self.add_production_calls("real", [build_conversation(("forbidden",))]).calls[0]
        replay_fields = build_conversation(latency_ms=400)
        replay_fields["turns"][4].text = "Sorry, could you say that again?"
        self.add_replay("replay", original, replay_fields)

    def add_example_runs(self):
        """Store the runs `voice`, `untimed` and `unrecorded` (timestamps, but no audio)."""
        bad = build_conversation(("deaf", "wrong_total")) | build_judge_fields()
        self.add_run("unrecorded", [("combo", bad)], with_audio=False, reason="rerun")
        imported = strip_timestamps(bad) | {"source": "imported"}
        self.add_run(
            "untimed",
            [("combo", strip_timestamps(bad) | {"medium": "text"}), ("allergy", imported)],
            reason="rerun",
        )
        self.add_run(
            "voice",
            [
                ("combo", build_conversation()),
                ("change-of-mind", bad),
                ("allergy", build_conversation(("slow",))),
            ],
        )
