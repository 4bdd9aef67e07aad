import pytest

from rig import config
from rig.config import find_settings, read_settings
from rig.errors import BadInput


def test_gate_mode_defaults_to_block(write_suite):
    assert read_settings(None).gate.mode == read_settings(write_suite("", "rig.toml")).gate.mode == "block"
    assert (
        read_settings(write_suite('\ufeff[gate]\r\nmode = "Warn"  # for now\r\n', "rig.toml")).gate.mode
        == "warn"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[gate]\nmode = off", r"line 2.*straight quotes"),
        ("[gate]\n# mode\nmode = false", r"rig.toml:3: gate.mode: should be 'off', 'warn' or 'block'"),
        ('[gate]\nmod = "off"', r"rig.toml:2: .*'gate.mod'. Did you mean `mode`, under a line `\[gate\]`"),
        ('gate = "off"', r"rig.toml:1: .*Did you mean `mode`"),
        ('[store]\nurl = ["hunter2"]', r"rig.toml:2: store.url: should be a valid string\.$"),
        ('[gate]\nmode = "öff"'.encode("cp1252"), "rig.toml:2: .*Save the file as UTF-8"),
        ("a = " + "[" * 5000, "too deep"),
        ('[watch]\nfolder = "~nobody-at-all/calls"', "rig.toml:2: .*not a known user's home"),
        ("a = " + "9" * 5000, "too long"),
    ],
)
def test_invalid_setting_error_names_line_and_cause(write_suite, text, message):
    with pytest.raises(BadInput, match=message):
        read_settings(write_suite(text, "rig.toml"))


def test_settings_search_stops_at_git_root(tmp_path):
    (inner := tmp_path / "project/tests").mkdir(parents=True)
    (tmp_path / "project/.git").mkdir()
    (tmp_path / "rig.toml").touch()
    assert find_settings(inner) is None
    (tmp_path / "project/rig.toml").touch()
    assert find_settings(inner) == tmp_path / "project/rig.toml"


def test_privacy_defaults_can_be_overridden(write_suite):
    assert read_settings(None).privacy.model_dump() == {"redact": ["cards"], "retention_days": None}
    path = write_suite('[privacy]\nredact = "Phones"\nretention_days = 30', "rig.toml")
    assert read_settings(path).privacy.model_dump() == {"redact": ["phones"], "retention_days": 30}


class Channel(config.Section):
    url: str
    tries: int = 1


class Alarms(config.Section):
    ceiling: float = 0
    channels: list[Channel] = []
    by_agent: dict[str, Channel] = {}


class NestedSettings(config.Settings):
    alarms: Alarms | None = None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[privacy]\nredact = [\n"cards",\n"names"]', r":2: privacy.redact: should be 'cards', 'phones' or"),
        ("[privacy]\r\nretention_days = true\r\n", r":2: privacy.retention_days: should be a valid integer"),
        ("[gate]\nretention_days = 3", r":2: .*`retention_days`, under a line `\[privacy\]`"),
        ('[[alarms.channels]]\nurl = "a"\n[[alarms.channels]]\nurl = 1', r":4: alarms.channels.url: should"),
        ('[[alarms.channels]]\nurl = "a"\n[[alarms.channels]]\ntries = 1', r":3: .*url is missing"),
        (
            '[[alarms.channels]]\nurl = "a"\ntrys = 1',
            r":3: .*`tries`, under a line `\[\[alarms.channels\]\]`",
        ),
        ('[alarms.channels]\nurl = "a"', r":1: .*Begin each with a line `\[\[alarms.channels\]\]`"),
        ('[alarms.by_agent.a]\nurl = "a"\ntrys = 1', r":3: .*under a line `\[alarms.by_agent.NAME\]`"),
    ],
)
def test_error_in_nested_table_names_its_line(write_suite, monkeypatch, text, message):
    monkeypatch.setattr(config, "Settings", NestedSettings)
    with pytest.raises(BadInput, match=message):
        read_settings(write_suite(text, "rig.toml"))
