from pathlib import Path

import pytest

from rig.errors import BadInput
from rig.text.files import EXPORT_ENCODINGS, UNICODE_ENCODINGS, read_prose, read_text


@pytest.mark.parametrize(
    "text", ["", "Agent: €\r\nCaller: yes", "✓", "id,text\n1,驹拂邓汇", "charset=cp1252 é"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_decoded_as_another_encoding(tmp_path, text, encoding):
    (path := tmp_path / "café menu.txt").write_bytes(text.encode(encoding))
    assert read_text(path) == read_text(path, encodings=EXPORT_ENCODINGS) == text


def test_only_exports_accept_cp1252(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("a\n½ À É, 9 €".encode("cp1252"))
    assert read_text(path, encodings=EXPORT_ENCODINGS) == "a\n½ À É, 9 €"
    with pytest.raises(BadInput, match=r"a\.csv:2: this is not UTF-8"):
        read_text(path)


@pytest.mark.parametrize("encodings", [UNICODE_ENCODINGS, EXPORT_ENCODINGS])
@pytest.mark.parametrize("content", [b"PK\3\4\x14\0", "Agent: hi".encode("utf-16-le"), "a".encode("utf-32")])
def test_binary_file_is_rejected(tmp_path, content, encodings):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(BadInput, match=":1: this is not UTF-8 text"):
        read_text(path, encodings=encodings)


def test_infinite_file_is_rejected():
    with pytest.raises(BadInput, match="over 10 MB"):
        read_prose(Path("/dev/zero"))
