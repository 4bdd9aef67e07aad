"""Callers' data is closed to other users, and leaves no copy in a temporary directory or the cache."""

import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rig import Store, forget_calls, import_calls
from rig.files import create_scratch_directory
from rig.llm.client import ResponseCache
from rig.speech.tts import synthesize
from rig.speech.voices import choose_voice, locate_voice

_SCRATCH_PROCESS_SOURCE = """
import sys, pathlib
from rig.files import create_scratch_directory
with create_scratch_directory(pathlib.Path(sys.argv[1])) as directory:
    (directory / "0.flac").write_text("unredacted")
    print(directory, flush=True)
    sys.stdin.read()
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def voice(tmp_path, monkeypatch):
    model = str(locate_voice(choose_voice("en", None)))
    monkeypatch.setenv("RIG_CACHE", str(tmp_path / "cache"))
    return model


@pytest.mark.parametrize(
    "create", [lambda home: Store(home).close(), lambda home: ResponseCache(home).put("ab", None, "answer")]
)
def test_a_new_data_directory_is_private_and_ignored_by_git(rig_home, create):
    create(rig_home)
    assert (get_mode(rig_home), (rig_home / ".gitignore").read_text()) == (0o700, "*\n")


@pytest.mark.parametrize(
    ("files", "mode", "expected_mode"),
    [
        ({".gitignore": "*\n", "notes.txt": ""}, 0o755, 0o700),
        ({"rig.db": ""}, 0o755, 0o700),
        ({".gitignore": "*\n"}, 0o770, 0o770),
        ({"agent.py": ""}, 0o755, 0o755),
        ({}, 0o1777, 0o1777),
    ],
)
def test_an_existing_data_directory_is_restricted_unless_it_is_shared(rig_home, files, mode, expected_mode):
    rig_home.mkdir()
    rig_home.chmod(mode)
    for name, text in files.items():
        (rig_home / name).write_text(text)
    Store().close()
    assert get_mode(rig_home) == expected_mode


def test_scratch_audio_is_removed_after_sigkill(tmp_path):
    command = [sys.executable, "-c", _SCRATCH_PROCESS_SOURCE, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        directory = Path(process.stdout.readline().strip())
        assert (directory / "0.flac").exists() and get_mode(directory) == 0o700
        process.kill()
    deadline = time.monotonic() + 60
    while directory.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not directory.exists()


def test_opening_the_store_removes_stale_scratch_only(rig_home):
    Store().close()
    with create_scratch_directory(rig_home) as live_directory:
        (stale_directory := live_directory.with_name("rig-stale")).mkdir()
        (stale_directory / "0.flac").touch()
        Store().close()
        assert (live_directory.exists(), stale_directory.exists()) == (True, False)
    assert not live_directory.exists()


def test_forgetting_removes_speech_that_was_cached_since_the_import(voice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    speech_directory = tmp_path / "cache" / "speech"
    synthesize("Hello.", voice)
    [older_entry] = speech_directory.rglob("*.wav")
    os.utime(older_entry, (0, 0))
    Path("call.txt").write_text("Caller: I am Ann Novak.\nAgent: Hello.")
    [call] = import_calls("call.txt").run.calls
    synthesize("I am Ann Novak.", voice)
    forget_calls([call.id], dry_run=True)
    assert (len(list(speech_directory.rglob("*.wav"))), get_mode(speech_directory)) == (2, 0o700)
    forget_calls([call.id])
    assert list(speech_directory.rglob("*.wav")) == [older_entry]


@pytest.mark.parametrize("size", [0, 20, 44, 5000, -1])
def test_truncated_cached_speech_is_synthesized_again(voice, tmp_path, size):
    expected_pcm = synthesize("Two colas.", voice).to_pcm16()
    [entry] = (tmp_path / "cache").rglob("*.wav")
    content, inode = entry.read_bytes(), entry.stat().st_ino
    assert (synthesize("Two colas.", voice).to_pcm16(), entry.stat().st_ino) == (expected_pcm, inode)
    entry.write_bytes(content[:size])
    assert (synthesize("Two colas.", voice).to_pcm16(), entry.read_bytes()) == (expected_pcm, content)


def test_forgetting_removes_the_agent_logs_from_before_a_resume(tmp_path, monkeypatch, rig_home):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIG_CACHE", str(tmp_path / "cache"))
    Path("call.txt").write_text("Caller: I am Ann Novak.\nAgent: Hello.")
    run = import_calls("call.txt").run
    run_directory = rig_home / "runs" / run.id
    for name in ("agent.log", "agent-until-20270105-093000.log", "prompt.md"):
        (run_directory / name).touch()
    forget_calls([run.calls[0].id])
    assert [path.name for path in run_directory.glob("[!.]*")] == ["prompt.md"]
