import shutil
from contextlib import closing

import pytest

from rig.store.store import Store
from tests.store.conftest import empty_data_directory, postgres, postgres_server  # noqa: F401
from tests.support.watching import WatchedProject, serve_alert_webhook, serve_smtp


@pytest.fixture
def watched(tmp_path, monkeypatch, rig_home, empty_data_directory, request):  # noqa: F811
    if getattr(request, "param", None) == "postgres":
        request.getfixturevalue("postgres")
    shutil.copytree(empty_data_directory, rig_home)
    monkeypatch.chdir(tmp_path)
    with closing(Store()) as store, serve_smtp() as mailbox, serve_alert_webhook() as hook:
        monkeypatch.setenv("PAGER_URL", hook.url)
        yield WatchedProject(tmp_path, store, mailbox, hook)
