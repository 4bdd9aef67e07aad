import pytest

from rig.cases.exporting import export_cases
from rig.cases.importing import Upload, import_cases
from rig.errors import BadInput

SUITE = """\
agent: {url: "ws://127.0.0.1:1/ws"}
context: {api_key: top-level-71}
contexts:
  shop: {password: swordfish, city: Leeds}
scenarios:
  - id: a
    context: {token: tok-81x, city: Paris}
    turns: [{say: My code is tok-81x.}, {say: A burger in Paris.}]
    expect: [{order: {url: "http://127.0.0.1:1/cart?token=cart-55z", items: [burger]}}]
  - {id: b, context: shop, turns: [{say: Fries.}], expect: [{says: fries}]}
"""
CREDENTIALS = "top-level-71", "swordfish", "tok-81x", "cart-55z"


@pytest.mark.parametrize("export_format", ["rig", "google"])
def test_importing_an_export_retains_literal_credentials(write_suite, export_format):
    suite = write_suite(SUITE)
    text = export_cases(suite, export_format).text
    assert not any(credential in text for credential in CREDENTIALS)
    import_cases([Upload("export.yaml", text)], suite)
    assert suite.read_text() == SUITE

    import_cases([Upload("export.yaml", text.replace("Paris", "Lyon").replace("Leeds", "York"))], suite)
    assert all(value in suite.read_text() for value in (*CREDENTIALS, "code is tok-81x", "in Lyon"))
    assert "REDACTED" not in suite.read_text()


def test_an_edited_value_with_a_masked_credential_is_rejected(write_suite):
    suite = write_suite(SUITE)
    with pytest.raises(BadInput, match=r"scenario 'a'.*would overwrite a credential"):
        import_cases([Upload("export.yaml", export_cases(suite).text.replace("/cart", "/basket"))], suite)
    assert suite.read_text() == SUITE


def test_a_credential_that_the_target_lacks_is_reported(write_suite, tmp_path):
    export = Upload("export.yaml", export_cases(write_suite(SUITE)).text)
    assert "Replace REDACTED" in str(import_cases([export], tmp_path / "new.yaml").notes)
