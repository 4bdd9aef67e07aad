"""The golden tests' access to undocumented names. Only this module changes in a refactoring."""

from itertools import islice

import numpy as np

from rig.audio.codecs import Pcm16
from rig.caller.script import ScriptWriter
from rig.config import Settings
from rig.config.quality import QualitySettings
from rig.experiments.sweep import build_sweep_points
from rig.loadtest.schedule import build_stages, cycle_calls, generate_arrival_times, is_sampled
from rig.quality.assessment import AssessmentConfig
from rig.runner.connection import generate_phone_numbers
from rig.runner.plan import make_plan
from rig.stubs.call_state import FaultInjector
from rig.stubs.log import StubCallConfig
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import load_suite
from rig.suite.schema import Profile

SETTINGS_MODEL = Settings


def get_cli():
    from typer.main import get_command

    from rig.cli.main import app

    return get_command(app)


def compute_scenario_hashes(suite_path):
    source = load_suite(suite_path)
    return {
        scenario.id: compute_scenario_hash(
            scenario if scenario.draft else source.suite.resolve_scenario(scenario), source
        )
        for scenario in source.suite.scenarios
    }


def sample_random_streams(suite_path):
    source = load_suite(suite_path)
    suite, calls = source.suite, make_plan(source).calls
    text_scenario, *audio_scenarios = (call.scenario for call in calls)
    text_writer, audio_writer = ScriptWriter(suite.agent, None), ScriptWriter(suite.agent, Pcm16(8000))
    injector = FaultInjector(
        StubCallConfig("call", seed=11, scenario="text"), "place_order", suite.stubs.tools["place_order"]
    )
    return {
        "text_noise": [
            utterance.text
            for repeat in range(3)
            for utterance in text_writer.write(text_scenario, repeat).utterances
        ],
        "audio_noise": {
            scenario.id: [
                _describe_audio(utterance) for utterance in [*script.utterances, script.gap] if utterance
            ]
            for scenario in audio_scenarios
            for script in [audio_writer.write(scenario, 0)]
        },
        "stub_faults": [[injector.sample_latency_ms(), bool(injector.sample_error())] for _ in range(8)],
        "load_arrivals_s": list(generate_arrival_times(build_stages(suite.load), 11)),
        "load_order": [[call.scenario.id, call.repeat] for call in islice(cycle_calls(calls, 11), 12)],
        "load_sample": [index for index in range(40) if is_sampled(11, index, 0.25)],
        "sweep_points": [name for name, _ in build_sweep_points(suite.sweep, Profile(), 11)],
        "phone_numbers": [list(generate_phone_numbers("run", index)) for index in range(2)],
        "quality_sample_offset": AssessmentConfig(QualitySettings(seed=11)).sample.offset,
    }


def _describe_audio(utterance):
    samples = np.frombuffer(b"".join(utterance.frames), np.int16).astype(float)
    blocks = np.array_split(samples, 16)
    return {
        "frame_count": len(utterance.frames),
        "rms": [round(float(np.sqrt(np.mean(block**2))), 1) for block in blocks],
        "delays_ms": utterance.delays_ms[::10],
        "injections": [list(injection) for injection in utterance.injections],
    }
