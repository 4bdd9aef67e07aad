"""Presents a suite to an editor: raw scenarios with `${NAME}` intact, and reversibly masked credentials."""

import hmac
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, repeat
from pathlib import Path
from secrets import token_bytes
from typing import Any, Literal
from urllib.parse import quote, quote_plus

from pydantic import BaseModel

from rig.cases.editor import SuiteEditor
from rig.cases.files import Data, to_list
from rig.errors import BadInput
from rig.suite.parser import pause_gc
from rig.suite.secrets import REDACTED, Secrets
from rig.text.formatting import map_scalars

_HMAC_KEY = token_bytes(16)
_PLACEHOLDER = re.compile(rf"{REDACTED}-[0-9a-f]{{8}}")
# A key and its value: plain, quoted, on the next line, or a variable's default.
_SETTING = re.compile(
    r"""(?<![\w-])(?=([\w-]+)["']?[ \t]*[:=][ \t]*(?:[>|][+-]?\s+|\n\s*(?!\s|[\w-]+:))?(?:&\S+ +)?"""
    r"""(?:["']?\$\{\w+:-([^}\n]*)|"((?:[^"\\\n]|\\.)*)|'((?:[^'\n]|'')*)"""
    r"""|([^\s{\[#$](?:[^\n#,}]|(?<! )#|,(?! ))*)))"""
)
_OPTION = re.compile(r"""--([\w-]+)["']?[=, ]+["']?([^\s"',\]]+)""")
_URL = re.compile(r"://[^\s\"']+")


def find_credentials(text: str) -> list[str]:
    """Find literal credentials by pattern matching, so that `text` need not be valid YAML."""
    credentials = [
        secret for url in _URL.findall(text) for secret in Secrets({}).add_request(url, {}).placeholders
    ]
    settings = {(name, "".join(values).strip()) for name, *values in _SETTING.findall(text)}
    for name, value in settings | set(_OPTION.findall(text)):
        if last_word := Secrets({}).add_request("", {name: value}).placeholders:
            credentials += [value, *last_word]
    return [secret for secret in credentials if "${" not in secret]


class CredentialMask:
    """Replaces each credential with a unique placeholder (a keyed hash), and restores it afterwards."""

    def __init__(self, credentials: Iterable[str]) -> None:
        parts = {part for credential in credentials for part in credential.splitlines()}
        # Each encoding needs its own placeholder to be restored exactly, so sort it after the plain form.
        encodings = {
            encoding
            for part in parts
            for encoding in (part, quote(part, safe=""), quote_plus(part), json.dumps(part)[1:-1])
        }
        sorted_encodings = sorted(encodings, key=lambda encoding: (len(encoding), " " not in encoding))
        self._placeholders = {
            encoding: _create_placeholder(encoding)
            for encoding in sorted_encodings
            if not _PLACEHOLDER.search(encoding)
        }
        self._secrets = Secrets(self._placeholders)
        self._originals = {placeholder: secret for secret, placeholder in self._placeholders.items()}

    def mask(self, data: Any) -> Any:
        return map_scalars(data, self._mask_scalar) if self._placeholders else data

    def unmask(self, data: Any) -> Any:
        return map_scalars(data, self._unmask_scalar)

    def _mask_scalar(self, value: Any) -> Any:
        masked = self._secrets.mask(str(value))
        return value if masked == str(value) else masked

    def _unmask_scalar(self, value: Any) -> Any:
        return _PLACEHOLDER.sub(self._get_original, value) if _PLACEHOLDER.search(str(value)) else value

    def _get_original(self, match: re.Match[str]) -> str:
        if match[0] not in self._originals:
            raise BadInput(f"{match[0]} is a placeholder for no credential of this suite. Type it again.")
        return self._originals[match[0]]


class CredentialRestorer:
    """Replaces each `REDACTED` of an imported export with the credential that the target suite has there."""

    def __init__(self, secrets: Secrets, suite_data: Any) -> None:
        self._secrets = secrets.select_literals()
        self._originals: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
        """By key and masked text, then by unmasked text."""
        self._index_originals(suite_data, "")

    def restore(self, imported: Any, existing: Any, key: str = "") -> Any:
        """`existing` is the target's value at the same key path, or None. Raises BadInput if ambiguous."""
        if isinstance(imported, dict):
            fields = existing if isinstance(existing, dict) else {}
            return {name: self.restore(item, fields.get(name), name) for name, item in imported.items()}
        if isinstance(imported, list):
            items = existing if isinstance(existing, list) else [existing]
            padded = chain(items, repeat(None))
            return [self.restore(item, old, key) for item, old in zip(imported, padded, strict=False)]
        if not (isinstance(imported, str) and REDACTED in imported):
            return imported
        candidates = self._originals.get((key, imported), {})
        if str(existing) in candidates or imported == existing:
            return existing
        if len(candidates) == 1:
            return next(iter(candidates.values()))
        if isinstance(existing, str) and "${" in existing and _matches_masked(existing, imported):
            return existing  # the credential has since moved to an environment variable
        if candidates or (isinstance(existing, str) and self._secrets.mask_data(existing, key) != existing):
            raise BadInput(
                f"`{key}: {imported}` would overwrite a credential in the suite. Replace {REDACTED} in the "
                "imported file with the credential, or with a ${NAME} variable."
            )
        return imported

    def _index_originals(self, data: Any, key: str) -> None:
        if isinstance(data, dict | list):
            for name, item in data.items() if isinstance(data, dict) else zip(repeat(key), data):
                self._index_originals(item, name)
        elif (masked := self._secrets.mask_data(str(data), key)) != str(data):
            self._originals[key, masked][str(data)] = data


def _matches_masked(text: str, masked: str) -> bool:
    return bool(re.fullmatch(".+".join(map(re.escape, masked.split(REDACTED))), text))


def _create_placeholder(secret: str) -> str:
    return f"{REDACTED}-{hmac.new(_HMAC_KEY, secret.encode(), 'sha256').hexdigest()[:8]}"


CallerKind = Literal["script", "clips", "replay", "persona", "answers"]


class Case(BaseModel):
    id: str
    file: str
    """The suite's file, or an included file."""
    line: int
    caller: CallerKind
    draft: list[str]
    """The scenario's missing references. If there are any, the scenario is skipped."""
    written: Data
    """The raw scenario, to modify and pass to `replace_scenario`."""


class Cases(BaseModel):
    version: str
    """Pass this to the functions in `rig.cases.edits`."""
    name: str
    scenarios: list[Case]
    matchers: dict[str, Any]
    contexts: dict[str, Any]


@pause_gc()
def read_cases(path: Path) -> Cases:
    """Raises BadInput if the suite is invalid. The suite need not have an agent or a scenario."""
    suite = SuiteEditor(path)
    loaded = suite.load()
    cases = []
    for file in suite.files:
        for index, name in enumerate(file.ids):
            scenario, line = suite.get_scenario(name), file.document.lines.get(("scenarios", index), 1)
            draft = list(map(str, to_list(scenario.get("draft"))))
            location = {"file": str(file.path), "line": line}
            cases.append(
                Case(id=name, **location, caller=get_caller_kind(scenario), draft=draft, written=scenario)
            )
    return Cases(
        version=suite.version,
        name=loaded.secrets.mask(loaded.suite.name),
        scenarios=cases,
        matchers=suite.get_named("matchers"),
        contexts=suite.get_named("contexts"),
    )


def get_caller_kind(scenario: Data) -> CallerKind:
    kinds: tuple[CallerKind, ...] = ("replay", "persona", "answers")
    has_clips = any(isinstance(turn, dict) and "audio" in turn for turn in to_list(scenario.get("turns")))
    return next((kind for kind in kinds if scenario.get(kind)), "clips" if has_clips else "script")
