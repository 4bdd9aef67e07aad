from contextlib import closing
from pathlib import Path

import pytest

from rig.config import read_settings
from rig.store.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Store()) as store:
        yield store


@pytest.fixture
def configure(store):
    def write_settings(text=""):
        Path("rig.toml").write_text(text)
        return read_settings(Path("rig.toml"))

    return write_settings
