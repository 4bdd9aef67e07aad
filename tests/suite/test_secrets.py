import html
import json
import random
from base64 import b64encode, urlsafe_b64encode
from urllib.parse import quote

import pytest

from rig.cli.onboarding import validate_agent
from rig.errors import BadInput
from rig.suite.secrets import Secrets

KEY = "k9/Zq+x&é7Lm>Pw3?Rt5Vb8Nc2Xd4Hf6"


def encode_base64(text, encode=b64encode):
    return encode(text.encode()).decode()


@pytest.mark.parametrize(
    "echo",
    [
        KEY[:-3],
        quote(KEY),
        quote(quote(KEY, safe=""), safe=""),
        html.escape(KEY),
        json.dumps(KEY)[1:-1].replace("/", "\\/"),
        repr(json.dumps(KEY))[2:-2],
        repr(KEY.encode())[2:-1],
        *(encode_base64(f"{user}:{KEY}") for user in ("a", "al", "ali")),
        quote(encode_base64(KEY), safe=""),
        encode_base64(KEY, urlsafe_b64encode),
    ],
)
def test_truncated_or_encoded_credential_is_masked(echo):
    masked = Secrets({}).add_values(KEY).mask(f"got '{echo}' there")
    before, _, after = masked.partition("REDACTED")
    assert after == "' there" and len(before) <= len("got '") + 8


def test_url_password_is_masked_in_decoded_form():
    secrets = Secrets({}).add_request(f"ws://al:{quote(KEY, safe='')}@127.0.0.1/ws", {})
    assert secrets.mask(f"wrong password {KEY[:20]}") == "wrong password REDACTED"


def test_variable_is_classified_as_credential_by_name_or_value():
    secrets = Secrets.from_variables({"API_TOKEN": "correct-horse-battery", "X": "Rt5Vb8Nc2Xd4Hf6Zq7Lm"})
    assert secrets.mask("correct-horse-b Rt5Vb8Nc2Xd4H") == "REDACTED REDACTED"


def test_shared_prefix_of_variable_or_url_is_not_masked():
    secrets = Secrets.from_variables({"ORDER": "ORDER-2027-000001"}).add_values("http://127.0.0.1:80/token")
    text = "ORDER-2027-000002 at http://127.0.0.1:81/ws"
    assert secrets.mask(text) == text


def test_only_credentials_are_masked_in_keys():
    secrets = Secrets({"size": "${FIELD}"}).add_values(KEY)
    assert secrets.mask_data({KEY: "size", "size": 1}) == {"REDACTED": "${FIELD}", "size": 1}


def test_inherited_credentials_are_masked(monkeypatch):
    monkeypatch.setenv("DEEPGRAM_API_KEY", KEY)
    monkeypatch.setenv("DATABASE_URL", "postgresql://al:long-password-1@db/calls")
    monkeypatch.setenv("XDG_SESSION_TYPE", "wayland")
    monkeypatch.setenv("SSH_AUTH_SOCK", "/run/user/1000/agent")
    harmless = "wayland /run/user/1000/agent"
    assert (
        Secrets({}).with_inherited.mask(f"{KEY} long-password-1 {harmless}")
        == f"REDACTED REDACTED {harmless}"
    )


def test_invalid_url_is_not_echoed():
    with pytest.raises(BadInput, match="not a URL") as raised:
        validate_agent("wss:/al:hunter22@127.0.0.1/ws", "twilio")
    assert "hunter22" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("Cookie", "theme=dark; sid=9f8e7d6c", "9f8e7d6c"),
        ("X-Authtoken", "zx81-k2", "zx81-k2"),
        ("X-Api-Passcode", "4829", "4829"),
        ("X-Anything", "v1:77ab", "v1:77ab"),
        ("Sec-WebSocket-Protocol", "realtime, key.ab12cd", "key.ab12cd"),
    ],
)
def test_a_header_value_is_masked_by_default(name, value, secret):
    assert Secrets({}).add_headers({name: value}).mask(f"got {secret} back") == "got REDACTED back"


def test_harmless_header_values_are_not_masked():
    headers = {"Accept": "application/json", "X-Api-Version": "2024-10-01", "X-Meal": "breakfast"}
    headers |= {"Cookie": "theme=dark; sid=9f8e7d6c", "X-Store": "1042"}
    text = "application/json 2024-10-01 breakfast dark 1042"
    assert Secrets({}).add_headers(headers).mask(text) == text


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("PGPASSWORD", "hunter2", "hunter2"),
        ("DB_PASS", "swordfish", "swordfish"),
        ("MYSQL_PWD", "r00t!", "r00t!"),
        ("GOOGLE_CREDENTIALS", '{"type": "account", "private_key": "MIIE\\nvQIBADAN9"}', "vQIBADAN9"),
        ("SLACK_WEBHOOK_URL", "http://127.0.0.1/services/T0/B0/Xy12Xy12Xy12Xy12Xy", "Xy12Xy12Xy12Xy12Xy"),
        ("CACHE", "redis://:pw12x@127.0.0.1/0", "pw12x"),
        ("VENDOR", "ab_77-x.Qz", "ab_77-x.Qz"),
        ("AWS_SECRET_ACCESS_KEY", "/k7MDENG/bPxRfiCY", "/k7MDENG/bPxRfiCY"),
    ],
)
def test_an_inherited_variable_is_masked_in_logs_by_default(name, value, secret):
    secrets = Secrets({}).add_environment({name: value}, is_inherited=True).for_logs
    assert secrets.mask(f"got {secret} back") == "got REDACTED back"
    assert secret not in secrets.mask(f"{name}={value}")


def test_harmless_inherited_variables_are_not_masked():
    variables = {"PWD": "/tmp/project1", "LLM_MODEL": "gpt-4o-mini", "API": "http://127.0.0.1:80/v1/orders"}
    variables |= {"MEAL": "breakfast", "GREETING": "Welcome to Burger Palace!", "DESK": "+12025550142"}
    variables |= {"USE_AUTH": "true", "MAX_TOKENS": "4096", "LANG": "en_US.UTF-8"}
    text = " ".join(variables.values())
    assert Secrets({}).add_environment(variables, is_inherited=True).for_logs.mask(text) == text


def test_random_tokens_are_masked_and_words_are_not_under_any_name():
    rng = random.Random(19)
    words = ["breakfast", "Lunch", "drive-thru", "late dinner", "Frühstück", "strengths"]
    for _ in range(200):
        name = rng.choice(["session", "key", "signature", "X-Tenant", "STORE", "cookie_flavor"])
        word, token = rng.choice(words), f"t{rng.getrandbits(64):x}"
        for value, expected in ((word, word), (token, "REDACTED")):
            for secrets in (
                Secrets({}).add_headers({"X-Custom": value}),
                Secrets({}).add_environment({"CUSTOM": value}, is_inherited=True),
            ):
                assert secrets.mask(f"one {value} please") == f"one {expected} please"
        named = {name: word}
        assert Secrets.from_variables({"MEAL": word}).add_request("", named).mask_data(named) == named


def test_a_password_that_is_a_word_is_masked_only_where_it_is_assigned():
    secrets = Secrets({}).add_request("", {"password": "burger"})
    assert secrets.mask('A burger. {"password": "burger"}') == 'A burger. {"password": "REDACTED"}'
    assert secrets.mask_data({"password": "burger", "item": "burger"}) == {
        "password": "REDACTED",
        "item": "burger",
    }


def test_hashes_use_the_same_placeholders_whatever_is_masked():
    secrets = Secrets({}).add_request("", {"session": "breakfast"}).add_headers({"X-Custom": "ab12cd"})
    assert secrets.mask("breakfast ab12cd") == "breakfast REDACTED"
    assert secrets.select_literals().verbatim.mask("breakfast ab12cd") == "REDACTED ab12cd"
