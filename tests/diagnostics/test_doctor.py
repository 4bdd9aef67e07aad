"""The rig's measurements agree with the reference agent's log. The benchmarks measure how closely."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rig
from rig.diagnostics.doctor import compute_errors, synthesize_replies, write_suite
from rig.diagnostics.ground_truth import ReferenceAgentConfig

TRANSPORTS = {"twilio": (8000, True), "pcm": (16000, False)}


def measure_errors(directory, transport, rate, paced):
    config = ReferenceAgentConfig(
        rate, synthesize_replies(["en_US-kristin-medium"], rate), 0.7, 0.3, paced, None, greets=False
    )
    suite = write_suite(directory, config, transport)
    run = rig.run_suite(suite, repeat=3, concurrency=3, transcribe=False, home=directory / "home")
    return compute_errors(run, directory, config)


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with ThreadPoolExecutor() as executor:
        return {
            name: executor.submit(measure_errors, tmp_path_factory.mktemp(name), name, *settings)
            for name, settings in TRANSPORTS.items()
        }


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_measurements_match_ground_truth(trials, transport):
    errors = trials[transport].result()
    assert (len(errors.latency_ms), len(errors.stop_ms)) == (9, 3)
    assert np.median(np.abs(errors.latency_ms + errors.stop_ms)) < 15
