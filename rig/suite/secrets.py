"""Detecting credentials in parameters, headers and the environment, and masking them in all output."""

import json
import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

RANDOM_TEXT = re.compile(r"(?i)(?=[a-z\d]{0,15}[a-z]\d+[a-z])[a-z\d]{16}")
SECRET_TERMS = "token|password|passwd|passcode|passphrase|pwd|secret|credentials?|authorization|jwt"
SECRET_TERMS += r"|(?:api|access|private|license)[-_ ]?key"

_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/]+)@")
_QUERY_FIELD = re.compile(r"[?&]([^=&#]+)=([^&#]+)")
_URL = re.compile(r"\w+://(?:([^/:@\s]*)(:[^/\s]*)?@)?[^/\s?#]*([^\s?#]*)\S*")
_URL_PATH_TOKEN = re.compile(r"(?=[\w:-]*\d)(?=[\w:-]*[A-Za-z])[\w:-]{16,}|(?=[a-z]*[A-Z])[A-Za-z]{20,}")
_SECRET_NAME = re.compile(rf"(?:{SECRET_TERMS})(?![a-z])")
_AMBIGUOUS_WORDS = {"auth", "key", "signature", "sig", "cookie", "session"}
"""In a parameter's name these may also have their everyday meaning, as in `session: breakfast`."""
_SYSTEM_SECRET_NAME = re.compile(r"(?:pass|pw|pin|salt|dsn|webhook|auth|key|sid|signature)(?![a-z])")
"""Unambiguous only in the name of a header or an environment variable."""
_HASHED_WORDS = {"auth", "authorization", "token", "key", "apikey", "secret", "password", "signature", "sig"}
_HASHED_WORDS |= {"cookie", "jwt", "session", "credential"}

_HARMLESS_HEADER = re.compile(
    r"(?i)accept(-\w+)?|content-(type|length|language|encoding)|user-agent|origin|host|cache-control"
    r"|connection|upgrade|date|[\w-]+-(version|beta|language)"
)
_HARMLESS_VARIABLE = re.compile(
    r"(?i)(LC|XDG|TERM|RUNNER|PYTEST|CONDA|GITHUB|RIG)_\w+|PYTHON\w+|\w*PATH|LANG(UAGE)?|(COLOR)?TERM|TZ"
    r"|LS_COLORS|PS\d|(\w+_)?(USER(NAME)?|LOGNAME|HOST(NAME)?|PORT|NAME|MODEL|VOICE|REGION|VERSION|LEVEL|ENV"
    r"|DIR|FILE|HOME|PROMPT|BRANCH|COMMIT|SHA|ARCH|NO_PROXY)"
)
_SETTING = re.compile(r"(?i)true|false|yes|none|null|auto|\d{1,3}|\d+\.\d+")
_NUMERIC = re.compile(r"\+?[\d.:,/() -]{1,16}")
_AUTH_SCHEME = re.compile(r"(?i)^(?:bearer|basic|token|digest|api-?key|key|bot) +")
_ASSIGNMENT = re.compile(r"([\w.-]+)=([^=].*)")
_NOT_A_WORD = re.compile(r"(?i)[b-df-hj-np-tv-xz]{6}|q[b-df-hj-np-tv-z]|secret|passw|token|abcd")
_MAX_WORD_LENGTH = 15
_MAX_COMPOUND_PARTS = 2
_MIN_UNNAMED_LENGTH = 8


class Credential(NamedTuple):
    value: str
    name: str = ""
    is_certain: bool = True
    """False where the value is masked only because nothing shows that it is harmless."""


def is_ordinary_text(value: str) -> bool:
    """Whether `value` has the form of natural-language words, such as `breakfast` or `drive-thru`."""
    compounds = [re.split(r"[-_'\u2019]", word.strip(".,!?")) for word in value.split()]
    return all(len(parts) <= _MAX_COMPOUND_PARTS and all(map(_is_word, parts)) for parts in compounds)


def is_secret_name(name: str) -> bool:
    """True for `api_key`, `X-Authtoken` and `PGPASSWORD`; false for `keyword`, `max_tokens` and `session`."""
    return bool(_SECRET_NAME.search(" ".join(_split_name(name))))


def is_system_secret_name(name: str) -> bool:
    """As `is_secret_name`, for a header or an environment variable: also true for `DB_PASS`."""
    return is_secret_name(name) or bool(_SYSTEM_SECRET_NAME.search(" ".join(_split_name(name))))


def find_url_credentials(text: str) -> Iterator[Credential]:
    """The passwords and the secret query fields of the URLs in `text`."""
    yield from map(Credential, _URL_PASSWORD.findall(text))
    for name, value in _QUERY_FIELD.findall(text):
        if name.lower() in _AMBIGUOUS_WORDS - {"session"}:  # in a URL, `key` has no everyday meaning
            yield Credential(value, name)
        yield from find_parameter_credentials(name, value)


def find_parameter_credentials(name: str, value: str) -> Iterator[Credential]:
    """A parameter is conversation data, so it is harmless unless its name or a URL in it says otherwise."""
    if "://" in value:
        yield from find_url_credentials(value)
    has_ambiguous_name = not _AMBIGUOUS_WORDS.isdisjoint(_split_name(name))
    if is_secret_name(name) or (has_ambiguous_name and not is_ordinary_text(value)):
        yield from _split_credential(name, value)


def find_header_credentials(name: str, value: str) -> Iterator[Credential]:
    """A header is a credential unless it is a standard one or its value is ordinary text."""
    if _HARMLESS_HEADER.fullmatch(name) and not is_secret_name(name):
        yield from find_url_credentials(value)
    elif is_system_secret_name(name) or name.lower() == "cookie":
        yield from _split_credential(name, value)
    elif not (is_ordinary_text(value) or _SETTING.fullmatch(value)):
        yield from (credential._replace(is_certain=False) for credential in _split_credential(name, value))


def find_variable_credentials(name: str, value: str, *, is_inherited: bool) -> Iterator[Credential]:
    """An inherited environment variable is a credential unless its name or value is known to be harmless."""
    value = value.strip()
    if _SETTING.fullmatch(value) or _is_path(value):
        return
    if value.startswith("{"):
        for key, text in _parse_json_strings(value):
            yield from find_variable_credentials(key, text, is_inherited=is_inherited)
    yield from find_url_credentials(value)
    if url := _URL.fullmatch(value):
        user, password, path = url.groups()
        tokens = [*_URL_PATH_TOKEN.findall(path), *([user] if user and not password else [])]
        yield from (Credential(token) for token in tokens if not is_ordinary_text(token))
        if "webhook" in name.lower() and (tokens or is_inherited):
            yield Credential(value, name)
    elif is_system_secret_name(name):
        if is_secret_name(name) or not _HARMLESS_VARIABLE.fullmatch(name):
            yield from _split_credential(name, value)
    elif not _HARMLESS_VARIABLE.fullmatch(name) and len(value) >= _MIN_UNNAMED_LENGTH:
        is_harmless = is_ordinary_text(value) or _NUMERIC.fullmatch(value)
        if RANDOM_TEXT.search(value) or (is_inherited and not is_harmless):
            yield Credential(value, name, is_certain=False)


def find_hashed_credentials(url: str, named: list[tuple[str, str]]) -> list[str]:
    """The values that scenario and profile hashes exclude. Changing this rule changes stored hashes."""
    fields = [*named, *_QUERY_FIELD.findall(url)]
    values = [value.rpartition(" ")[2] for name, value in fields if _HASHED_WORDS & set(_split_name(name))]
    return [*values, *_URL_PASSWORD.findall(url)]


def _split_credential(name: str, value: str) -> Iterator[Credential]:
    """The value without its authentication scheme, and each part that a server may quote alone."""
    value = _AUTH_SCHEME.sub("", value.strip())
    parts = [part for part in re.split(r"[\s;,]+", value) if part]
    is_cookie = name.lower() == "cookie" and "=" in value
    if not is_cookie:
        yield Credential(value, name)
    if value.startswith(("{", "-----")):  # JSON and PEM: their other parts are boilerplate
        return
    for part in parts:
        field = _ASSIGNMENT.fullmatch(part)
        key, text = (field[1], field[2].strip('"')) if field else ("", part)
        is_named = is_system_secret_name(key) or "sess" in key.lower()
        if text != value and (is_named or not (is_ordinary_text(text) or _SETTING.fullmatch(text))):
            yield from (
                Credential(encoding, key or name, is_named or is_cookie) for encoding in {text, unquote(text)}
            )


def _is_word(text: str) -> bool:
    has_word_case = text in (text.lower(), text.capitalize(), text.upper())
    return text.isalpha() and has_word_case and len(text) <= _MAX_WORD_LENGTH and not _NOT_A_WORD.search(text)


def _is_path(value: str) -> bool:
    """A base64 key can also start with a slash, so the top-level directory has to exist."""
    top_level = re.match(r"/[\w.-]{0,64}(?=[/:]|$)", value)
    return value.startswith(("./", "../", "~/")) or bool(top_level and Path(top_level[0]).exists())


def _split_name(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _parse_json_strings(text: str) -> list[tuple[str, str]]:
    """The string fields at any depth, or none if `text` is not JSON."""
    fields: list[tuple[str, Any]] = []
    try:
        json.loads(text, object_pairs_hook=fields.extend)
    except ValueError, RecursionError:
        return []
    return [(key, value) for key, value in fields if isinstance(value, str)]


REDACTED = "REDACTED"
"""A plain scalar, so that a masked suite is still valid YAML."""

_MIN_MASKED_LENGTH = 4
"""Masking a value such as `1` or `en` would corrupt every message and protect nothing."""
_MIN_SUBSTRING_LENGTH = 8
_UNIQUE_PREFIX_LENGTH = 12
"""A credential's prefix of this many characters does not occur by chance."""
_COMMON_PREFIX = re.compile(rf"^/|^\w+://|\$\{{|{REDACTED}")
"""Paths, URLs and placeholders share their prefixes with harmless text."""
_REST_OF_TOKEN = r"""(?:[^\s"'\\]|\\+[^\s"'\\])*"""
_ASSIGNMENT_SEPARATOR = (
    r"""(?:[\\"' \t]*[:=][\\"'\s]*(?:[>|][+-]?\s+|&\S+ +|(?:bearer|basic) +)?|\\?["'], \\?["']| is | )"""
)
"""What separates a credential's name from its value in YAML, JSON, a log line or a sentence."""


@dataclass(frozen=True)
class Secrets:
    placeholders: Mapping[str, str]
    """Maps each secret to its placeholder."""
    credentials: frozenset[str] = frozenset()
    """The secrets that grant access. These are also masked when escaped, base64-encoded or truncated."""
    words: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The values that are ordinary words. Each is masked only where it is assigned to one of its names."""
    hashed: Mapping[str, str] | None = None
    """The placeholders that scenario and profile hashes use. None means `placeholders`."""

    @staticmethod
    def from_variables(variables: Mapping[str, str]) -> Secrets:
        placeholders = {value: f"${{{name}}}" for name, value in variables.items()}
        credentials = frozenset(
            value
            for name, value in variables.items()
            if is_system_secret_name(name)
            or RANDOM_TEXT.search(value)
            or any(find_parameter_credentials(name, value))
        )
        words = filter(is_ordinary_text, placeholders.keys() - credentials)
        return Secrets(placeholders, credentials, dict.fromkeys(words, frozenset()))

    def add_values(self, *values: str | None) -> Secrets:
        present = list(filter(None, values))
        return self._add_credentials(map(Credential, present), present)

    def add_request(self, url: str, parameters: Mapping[str, str]) -> Secrets:
        """Add the credentials in a URL and its parameters, which may be literals in the suite."""
        found = [
            credential
            for name, value in parameters.items()
            for credential in find_parameter_credentials(name, value)
        ]
        return self._add_credentials(
            [*found, *find_url_credentials(url)], find_hashed_credentials(url, [*parameters.items()])
        )

    def add_headers(self, headers: Mapping[str, str]) -> Secrets:
        found = [
            credential
            for name, value in headers.items()
            for credential in find_header_credentials(name, value)
        ]
        return self._add_credentials(found, find_hashed_credentials("", [*headers.items()]))

    def add_environment(self, variables: Mapping[str, str], *, is_inherited: bool = False) -> Secrets:
        return self._add_credentials(
            credential
            for name, value in variables.items()
            for credential in find_variable_credentials(name, value, is_inherited=is_inherited)
        )

    def _add_credentials(self, found: Iterable[Credential], hashed_values: Iterable[str] = ()) -> Secrets:
        """Returns `self` if nothing is new, which keeps its compiled pattern."""
        placeholders, credentials, words = dict(self.placeholders), set(self.credentials), dict(self.words)
        for value, name, is_certain in filter(lambda credential: credential.value, found):
            if placeholders.setdefault(value, REDACTED) == REDACTED and _is_common(value, is_certain):
                words[value] = words.get(value, frozenset()) | {name}
                continue
            words.pop(value, None)
            if is_certain or RANDOM_TEXT.search(value):
                credentials.add(value)
        hashed = dict.fromkeys(filter(None, hashed_values), REDACTED) | dict(self.verbatim.placeholders)
        extended = Secrets(placeholders, frozenset(credentials), words, hashed)
        return self if extended == self else extended

    def select_literals(self) -> Secrets:
        """Select the secrets that are literals in the suite, not values of `${NAME}`."""
        return self.select(lambda _, placeholder: placeholder == REDACTED)

    def select(self, predicate: Callable[[str, str], bool]) -> Secrets:
        """The secrets for which `predicate(value, placeholder)` holds, matched in full only."""
        placeholders, hashed = (
            {value: placeholder for value, placeholder in mapping.items() if predicate(value, placeholder)}
            for mapping in (self.placeholders, self.verbatim.placeholders)
        )
        words = {value: names for value, names in self.words.items() if placeholders.get(value) == REDACTED}
        return Secrets(placeholders, words=words, hashed=hashed)

    @cached_property
    def verbatim(self) -> Secrets:
        """For hashes: exact matches only, so that a change in the masking heuristics changes no hash."""
        return Secrets(self.placeholders if self.hashed is None else self.hashed)

    @cached_property
    def inverse(self) -> Secrets:
        """Its `mask` replaces each `${NAME}` placeholder with the variable's value."""
        return Secrets(
            {
                placeholder: value
                for value, placeholder in self.placeholders.items()
                if placeholder != REDACTED
            }
        )

    @cached_property
    def with_inherited(self) -> Secrets:
        """Adds the credentials in `os.environ`, which commands and hooks inherit without a `${NAME}`."""
        return self.add_environment(os.environ, is_inherited=True)

    @cached_property
    def for_logs(self) -> Secrets:
        """A program can print a password without its name, so logs mask it even if it is a word."""
        words = {
            value: names
            for value, names in self.words.items()
            if not any(not name or is_system_secret_name(name) for name in names)
        }
        return replace(self, words=words)

    def mask_data(self, data: Any, name: str = "") -> Any:
        """Mask every string in JSON data. `name` is the key that holds `data`."""
        if isinstance(data, dict):
            return {self.mask_key(key): self.mask_data(item, key) for key, item in data.items()}
        if isinstance(data, list):
            return [self.mask_data(item, name) for item in data]
        if not isinstance(data, str):
            return data
        if self.words.get(data) and (name in self.words[data] or is_secret_name(name)):
            return REDACTED
        return self.mask(data)

    def mask_key(self, name: str) -> str:
        """Mask a key only if it contains a credential: a variable's value may be a key such as `size`."""
        has_credential = any(
            len(credential) >= _UNIQUE_PREFIX_LENGTH and credential in name for credential in self.credentials
        )
        return self.mask(name) if has_credential or "${" in name else name  # `inverse` restores a placeholder

    def mask(self, text: str) -> str:
        for word, pattern in self._word_patterns.items():
            if word in text:
                text = pattern.sub(rf"\1{REDACTED}", text)
        if not self._encodings:
            return text
        return self._pattern.sub(lambda match: self._encodings.get(match[0], REDACTED), text)

    @cached_property
    def _word_patterns(self) -> dict[str, re.Pattern[str]]:
        patterns = {}
        for word, names in self.words.items():
            if names and len(word) >= _MIN_MASKED_LENGTH:
                keys = "|".join([SECRET_TERMS, "bearer", *map(re.escape, filter(None, names))])
                prefix = rf"(?i:(?:{keys}){_ASSIGNMENT_SEPARATOR})|://[^/:@\s]*:"
                patterns[word] = re.compile(rf"({prefix}){re.escape(word)}(?!\w)")
        return patterns

    @cached_property
    def _encodings(self) -> dict[str, str]:
        return {
            encoding: placeholder
            for secret, placeholder in self.placeholders.items()
            if secret not in self.words
            for part in (secret, *secret.splitlines())  # logs are read line by line
            if len(part) >= _MIN_MASKED_LENGTH
            for encoding in (part, quote(part, safe=""), quote_plus(part), json.dumps(part)[1:-1])
        }

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        exact_patterns = [
            re.escape(encoding)
            if len(encoding) >= _MIN_SUBSTRING_LENGTH
            else rf"(?<!\w){re.escape(encoding)}(?!\w)"
            for encoding in sorted(self._encodings, key=len, reverse=True)
        ]
        prefixes = {
            prefix
            for credential in self.credentials
            for form in (credential, unquote(credential))
            for prefix in _build_prefix_patterns(form)
        }
        return re.compile(
            "|".join([*exact_patterns, *(prefix + _REST_OF_TOKEN for prefix in sorted(prefixes))])
        )


def _build_prefix_patterns(credential: str) -> Iterator[str]:
    """Yield patterns for the credential's prefix in each encoding, since messages truncate echoed values."""
    if len(credential) < _MIN_SUBSTRING_LENGTH or _COMMON_PREFIX.search(credential):
        return
    prefix = credential[:_UNIQUE_PREFIX_LENGTH]
    yield "".join(map(_build_escape_pattern, prefix))
    raw = prefix.encode(errors="replace")
    for skipped in range(3):  # base64 encodes 3-byte groups, and `Basic` prepends a name of any length
        encoded = b64encode(raw[skipped:]).decode()[: (len(raw) - skipped) * 4 // 3]
        yield re.sub("[+/]", "(?:[-+/_]|%2[BbFf])", encoded)


def _build_escape_pattern(character: str) -> str:
    """Return a pattern for `character`, either literal or escaped for a URL, HTML, JSON or `repr`."""
    if character.isascii() and character.isalnum():
        return character
    return rf"(?:\\{{0,3}}{re.escape(character)}|\+|(?:(?:%|%25|\\\\?x|\\\\?u\w\w)\w\w){{1,4}}|&#?\w+;)"


def _is_common(value: str, is_certain: bool) -> bool:
    """Whether `value` is likely to occur in a conversation with another meaning."""
    if value.isdigit():
        return not is_certain and len(value) <= _MIN_MASKED_LENGTH
    return is_ordinary_text(value) and (value.isalpha() or not is_certain)
