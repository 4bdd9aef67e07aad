import json
from pathlib import Path

import pytest

from rig.errors import BadInput
from rig.model_cache import download_file
from rig.speech.asr import check_language
from rig.speech.voices import DEFAULT_VOICES, SHORT_NAMES, VOICES_REPO, choose_voice


@pytest.mark.parametrize(
    ("language", "name", "voice"),
    [
        ("en", None, "en_US-bryce-medium"),
        ("en-gb", None, "en_GB-cori-high"),
        ("en-AU", None, "en_US-bryce-medium"),
        ("de", None, "de_DE-thorsten-medium"),
        ("pt_BR", None, "pt_BR-faber-medium"),
        ("pt-PT", None, "pt_PT-tugão-medium"),
        ("nb", None, "no_NO-talesyntese-medium"),
        ("zh-Hans-CN", None, "zh_CN-huayan-medium"),
        ("en-GB", "kristin", "en_US-kristin-medium"),
        ("de", "de_DE-eva_k-x_low", "de_DE-eva_k-x_low"),
    ],
)
def test_voice_is_selected_by_language_and_name(language: str, name: str | None, voice: str) -> None:
    assert choose_voice(language, name) == voice


@pytest.mark.parametrize(
    ("language", "name", "advice"),
    [
        ("yo", None, "no voice for the language 'yo'"),
        ("English", None, "not a language tag"),
        ("de", "kristin", "de_DE-thorsten-medium"),
        ("en", "de_DE-thorsten-medium", "en_US-bryce-medium"),
        ("en", "kristen", "mean 'kristin'"),
        ("en", "en_US-john", "mean 'en_US-john-medium'"),
        ("de", "thorsten", "mean 'de_DE-thorsten-medium'"),
        ("en", "nowhere.onnx", "no voice file"),
    ],
)
def test_invalid_voice_error_suggests_fix(language: str, name: str | None, advice: str) -> None:
    with pytest.raises(BadInput, match=advice):
        choose_voice(language, name)


def test_voice_file_language_is_validated(tmp_path: Path) -> None:
    model = tmp_path / "mine.onnx"
    model.touch()
    with pytest.raises(BadInput, match=r"onnx\.json"):
        choose_voice("en", str(model))
    (tmp_path / "mine.onnx.json").write_text('{"espeak": {"voice": "en-gb-x-rp"}}')
    assert choose_voice("en", str(model)) == str(model.resolve())
    with pytest.raises(BadInput, match="speaks 'en'"):
        choose_voice("fr", str(model))


def test_builtin_voices_exist_and_have_asr_support() -> None:
    catalogue = json.loads(download_file(VOICES_REPO, "voices.json").read_bytes())
    for voice in (*DEFAULT_VOICES, *SHORT_NAMES.values()):
        language = catalogue[voice]["language"]["code"]
        assert choose_voice(language, voice) == voice
        check_language(language)
