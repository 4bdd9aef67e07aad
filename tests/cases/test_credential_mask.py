"""Literal credentials in a suite are masked for an editor, and restored exactly."""

import pytest

from rig.cases.listing import CredentialMask, find_credentials
from rig.errors import BadInput


def test_every_encoding_of_a_credential_is_restored():
    text = "password: 'p@ss wörd'\nurl: ws://h/p%40ss%20w%C3%B6rd/p%40ss+w%C3%B6rd\nsay: a key lime pie\n"
    mask = CredentialMask(find_credentials(text))
    masked = mask.mask(text)
    assert masked.count("REDACTED-") == 3 and "a key lime pie" in masked
    assert mask.unmask(masked) == text


def test_placeholder_from_another_suite_is_rejected():
    with pytest.raises(BadInput, match="Type it again"):
        CredentialMask([]).unmask({"token": CredentialMask(["a-secret"]).mask("a-secret")})
