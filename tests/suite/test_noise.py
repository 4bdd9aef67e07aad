from typing import get_args

import jsonschema
import pytest
from pydantic import ValidationError

from rig.suite.noise import Noise, Preset


def test_settings_are_parsed_from_strings():
    noise = Noise.model_validate({"text": "0.3", "background": "cafe", "snr_db": "15", "packet_loss": "0.02"})
    assert noise.list_conditions() == [("text",), ("background", "snr_db"), ("packet_loss",)]


@pytest.mark.parametrize("name", get_args(Preset))
def test_preset_name_expands_to_valid_settings(name):
    expanded = Noise.model_validate(name).expand_preset()
    assert expanded.preset is None
    assert Noise.model_validate(expanded.model_dump(exclude_unset=True)) == expanded
    jsonschema.validate(name, Noise.model_json_schema())


def test_explicit_and_inner_settings_take_precedence():
    outer = Noise(preset="mobile-street", snr_db=3, text=0.5)
    merged = Noise(background="car", codec="off", packet_loss=0).merge_over(outer)
    assert (merged.background, merged.snr_db, merged.text, merged.codec) == ("car", 3, 0.5, None)
    assert merged.list_conditions() == [
        ("text",),
        ("background", "snr_db"),
        ("telephone_band",),
        ("jitter_ms",),
    ]


def test_clean_preset_disables_inherited_noise():
    assert Noise(preset="clean").merge_over(Noise(preset="speakerphone", text=1)).list_conditions() == []


def test_parameter_alone_enables_no_condition():
    assert Noise(snr_db=0, loss_burst=5, meaning=True, echo_delay_ms=90).list_conditions() == []
    assert Noise(echo_db=0).list_conditions() == [("echo_db",)]


def test_sound_paths_are_relative_to_the_suite(tmp_path):
    noise = Noise.model_validate({"background": "hum.wav", "sound": "door"}, context={"folder": tmp_path})
    assert (noise.background, noise.sound) == (str(tmp_path / "hum.wav"), "door")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"background": "caffe"}, "Did you mean 'cafe'"),
        ({"packet_loss": "2"}, "less than or equal to 1"),
        ({"snr_db": "nan"}, "snr_db"),
        ("mobile", "mobile-street"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        Noise.model_validate(settings)
