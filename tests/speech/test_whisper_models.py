from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from rig.errors import BadInput
from rig.model_cache import download_file
from rig.speech.whisper_models import DEFAULT_WHISPER, locate_whisper


def test_transformers_directory_is_converted_once(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    from_the_hub = locate_whisper()
    source = download_file(DEFAULT_WHISPER, "model.safetensors").parent
    monkeypatch.setenv("RIG_CACHE", str(tmp_path))
    converted = locate_whisper(str(source))
    assert converted.is_relative_to(tmp_path)
    for name in ("config.json", "model.bin", "preprocessor_config.json", "tokenizer.json"):
        assert (converted / name).stat().st_size == (from_the_hub / name).stat().st_size
    monkeypatch.delattr("rig.speech.whisper_models.convert_whisper")
    assert locate_whisper(str(source)) == converted


def test_converted_directory_is_used_directly() -> None:
    assert locate_whisper(str(locate_whisper())) == locate_whisper().resolve()


def test_directory_without_model_is_rejected(tmp_path: Path) -> None:
    with pytest.raises(BadInput, match=r"lacks config\.json"):
        locate_whisper(str(tmp_path))
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_text("{}")
    save_file({"other": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(BadInput, match="no Whisper model"):
        locate_whisper(str(tmp_path))


@pytest.mark.parametrize(
    ("model", "advice"), [("smal", "mean 'small'"), ("./gone", "no directory"), ("", "no directory")]
)
def test_unknown_model_name_is_rejected(model: str, advice: str) -> None:
    with pytest.raises(BadInput, match=advice):
        locate_whisper(model)
