import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig.errors import RigError
from rig.model_cache import get_cache_directory, get_or_create_entry
from rig.speech.tts import synthesize
from rig.speech.whisper_models import locate_whisper
from tests.support.servers import serve_http


@pytest.fixture
def empty_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("RIG_CACHE", str(tmp_path))
    return tmp_path


def test_rig_cache_overrides_default_cache_directory(
    empty_cache: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    assert get_cache_directory() == empty_cache
    monkeypatch.delenv("RIG_CACHE")
    assert "voicerig" in get_cache_directory().parts


def test_concurrent_writers_create_entry_once(empty_cache: Path) -> None:
    writes = []

    def create_entry(path: Path) -> None:
        writes.append(path.write_text("whole"))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: get_or_create_entry("a/b", create_entry).read_text(), range(8))) == {
            "whole"
        }
    assert len(writes) == 1


def test_failed_write_leaves_no_entry(empty_cache: Path) -> None:
    def fill_the_disk(path: Path) -> None:
        path.write_text("half")
        raise OSError("No space left on device")

    with pytest.raises(RigError, match=r"No space left.*RIG_CACHE"):
        get_or_create_entry("entry", fill_the_disk)
    assert get_or_create_entry("entry", lambda path: path.write_text("whole")).read_text() == "whole"


def test_download_error_gives_cause_and_fix(empty_cache: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def raise_connection_error(*_: str, **__: object) -> str:
        raise ConnectionError("connection refused")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_connection_error)
    with pytest.raises(RigError, match=r"(?s)openai/whisper-base: connection refused.*HF_ENDPOINT"):
        locate_whisper("openai/whisper-base")


def test_warm_cache_imports_neither_hub_client_nor_tts() -> None:
    synthesize("Hello there.", "en_US-john-medium")
    locate_whisper()
    script = """
import sys
from rig.speech.asr import Recognizer, check_language
from rig.speech.tts import synthesize
from rig.speech.whisper_models import locate_whisper
check_language("de")
clip, folder = synthesize("Hello there.", "en_US-john-medium"), locate_whisper()
assert "ctranslate2" not in sys.modules
Recognizer(folder).transcribe([clip], "en")
assert not {"huggingface_hub", "piper_tts", "onnxruntime"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_huge_hub_timeouts_do_not_overflow(tmp_path):
    script = "from rig.model_cache import download_file; download_file('owner/model', 'voices.json')"
    with serve_http(lambda request: (404, "{}")) as port:
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path)}
        environment |= dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "99999999999")
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
    assert "Could not download voices.json" in result.stderr
    assert "too large" not in result.stderr and "OverflowError" not in result.stderr
