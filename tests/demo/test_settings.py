import pytest

from rig.demo.settings import get_end_of_speech_ms, read_environment_faults


def test_call_parameter_overrides_environment_delay(monkeypatch):
    assert get_end_of_speech_ms({}) == 800
    monkeypatch.setenv("DEMO_END_OF_SPEECH_MS", "1200")
    assert (get_end_of_speech_ms({}), get_end_of_speech_ms({"end_of_speech_ms": "300"})) == (1200, 300)
    with pytest.raises(ValueError, match="100 to 4000"):
        get_end_of_speech_ms({"end_of_speech_ms": "0.5"})


def test_faults_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("DEMO_FAULTS", "slow, mute")
    assert read_environment_faults() == ["slow", "mute"]
    monkeypatch.setenv("DEMO_FAULTS", "sloth")
    with pytest.raises(ValueError, match="sloth"):
        read_environment_faults()
