import pytest

from tests.support.browser import (  # noqa: F401
    browser_context,
    client,
    console,
    console_server,
    page,
)
from tests.support.showroom import Showroom


@pytest.fixture
def showroom(console):  # noqa: F811
    return Showroom(console.store, console.directory)
