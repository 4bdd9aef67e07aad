from rig.analysis.alignment import summarize_run
from rig.analysis.compare import rank_sweep_points
from rig.record.comparison import ProfileVersion
from tests.support.runs import create_call, create_run


def rank_points(**points):
    sides = [
        summarize_run(create_run(calls, profile=ProfileVersion(name=name, version=name, parameters={})))
        for name, calls in points.items()
    ]
    return [(point.rank, point.profile.name) for point in rank_sweep_points(sides).points]


def build_scored_calls(a, b, latency_ms):
    return [
        create_call("a", score=a, latencies=[latency_ms]),
        create_call("b", score=b, latencies=[latency_ms]),
    ]


def test_points_rank_by_mean_score_then_stability_then_speed():
    assert rank_points(
        erratic=build_scored_calls(100, 60, 100),
        slow=build_scored_calls(80, 80, 900),
        fast=build_scored_calls(80, 80, 500),
        best=build_scored_calls(100, 62, 2000),
    ) == [(1, "best"), (2, "fast"), (3, "slow"), (4, "erratic")]


def test_rig_error_on_hard_scenario_does_not_improve_rank():
    lucky = [create_call("a", score=90), create_call("b", "error", 0)]
    assert rank_points(
        void=[create_call("a", "error")], lucky=lucky, whole=build_scored_calls(95, 20, 500)
    ) == [
        (1, "whole"),
        (2, "lucky"),
        (None, "void"),
    ]
