import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from itertools import count
from pathlib import Path

import psycopg
import pytest

from rig.store.store import Store
from rig.workers.agent_process import find_free_port
from tests.support.history import HistoryBuilder
from tests.support.programs import require_program

_database_numbers = count()


@pytest.fixture(scope="session")
def empty_data_directory(tmp_path_factory):
    """Copying a store is quicker than migrating one."""
    Store(home := tmp_path_factory.mktemp("blank")).close()
    return home


@pytest.fixture
def history(empty_data_directory, rig_home, tmp_path):
    shutil.copytree(empty_data_directory, rig_home)
    with closing(Store()) as store:
        yield HistoryBuilder(store, tmp_path / "suite.yaml")


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of a password-protected server on loopback. PostgreSQL does not run as root."""
    initdb = require_program("initdb")
    user, port = "nobody" if os.geteuid() == 0 else None, find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        Path(directory, "password").write_text("s3cret@word")
        run_program(
            "initdb", "-U", "rig", "--pwfile=password", "--auth=md5", "--no-sync", "--no-locale", "-E", "UTF8"
        )
        settings = f"-h 127.0.0.1 -p {port} -k '' -c fsync=off -c timezone=Asia/Tokyo"
        run_program("pg_ctl", "start", "-w", "-l", "log", "-o", settings)
        try:
            yield f"postgresql://rig:s3cret%40word@127.0.0.1:{port}"
        finally:
            run_program("pg_ctl", "stop", "-w", "-m", "immediate")


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    """An empty database, set in RIG_STORE_URL."""
    name = f"test{next(_database_numbers)}"
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    monkeypatch.setenv("RIG_STORE_URL", url := f"{postgres_server}/{name}")
    return url
