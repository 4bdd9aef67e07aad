"""The fingerprint of the version under test: one hash for each input that a result depends on.

Components are hashed separately, so that the gate can name the ones that changed. Credentials are masked
before hashing: rotating one is not a new version, and none can be brute-forced from a stored hash.
"""

import ast
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

from rig.judge.llm.versions import build_rubric
from rig.outputs import is_result_file
from rig.suite.agent import Agent
from rig.suite.hashing import compute_prompt_hash
from rig.suite.loader import SuiteFile
from rig.suite.schema import iter_credential_candidates
from rig.suite.secrets import Secrets

_TIMEOUT_S = 20
_SUBMODULE_MODE = "160000"
_MAX_PATHS_PER_COMMAND = 500


def get_git_head(directory: Path) -> tuple[str | None, bool | None]:
    """Return the HEAD commit and whether the working tree is dirty, or (None, None) outside a repository."""
    status = _try_git(directory, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    if not (commit := re.search(r"^# branch\.oid ([0-9a-f]+)$", status, re.MULTILINE)):
        return None, None
    return commit[1], any(not line.startswith("#") for line in status.splitlines())


def resolve_revision(directory: Path, revision: str) -> str | None:
    """Resolve a branch, a tag or a hash prefix to a commit hash."""
    return (
        _try_git(directory, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        or None
    )


def hash_tracked_files(directory: Path, data_directory: Path) -> str | None:
    """Hash the working-tree content of the whole repository. Staging or committing it changes nothing.

    The rig's own reports and `data_directory` are excluded, since each run changes them.
    Returns None outside a repository. Raises OSError in a repository that git cannot read.
    """
    directory, data_directory = directory.resolve(), data_directory.resolve()
    root = next((path for path in (directory, *directory.parents) if (path / ".git").exists()), None)
    if not root:
        return None
    excluded = None if directory.is_relative_to(data_directory) else f"{data_directory}/"
    digest = hashlib.sha256()
    for path, object_id in sorted(_list_object_ids(root)):
        is_stored_data = excluded and f"{root}/{path}".startswith(excluded)
        if not (is_stored_data or is_result_file(root / path)):
            digest.update(os.fsencode(f"{path}\0{object_id}\0"))
    return digest.hexdigest()[:16]


def _list_object_ids(root: Path) -> Iterator[tuple[str, str]]:
    """Yield each tracked path with the object id that `git add` would give it. Deleted files are omitted."""
    stale = set(_run_git(root, "diff-files", "--name-only", "--ignore-submodules", "-z").split("\0"))
    modified, entries = [], {}
    for line in filter(None, _run_git(root, "ls-files", "--stage", "-v", "-z").split("\0")):
        metadata, _, path = line.partition("\t")
        entries[path] = metadata.split()
    for path, (tag, mode, object_id, _) in entries.items():
        # `diff-files` skips files marked assume-unchanged (a lowercase tag) or skip-worktree (S).
        is_unmonitored = (tag.islower() or tag == "S") and (root / path).is_file()
        if mode == _SUBMODULE_MODE and (root / path / ".git").exists():
            yield from ((f"{path}/{name}", inner_id) for name, inner_id in _list_object_ids(root / path))
        elif path not in stale and not is_unmonitored:
            yield path, object_id
        elif (root / path).is_symlink():
            target = os.fsencode((root / path).readlink())
            yield path, _run_git(root, "hash-object", "--stdin", stdin=target).strip()
        elif (root / path).is_file():
            modified.append(path)
    for paths in batched(modified, _MAX_PATHS_PER_COMMAND, strict=False):
        yield from zip(paths, _run_git(root, "hash-object", "--", *paths).split(), strict=True)


def _try_git(directory: Path, *arguments: str) -> str:
    try:
        return _run_git(directory, *arguments).strip()
    except OSError:
        return ""


def _run_git(directory: Path, *arguments: str, stdin: bytes = b"") -> str:
    """Raises OSError if git is missing, times out or exits with an error."""
    command = ["git", "--no-optional-locks", "-C", str(directory), *arguments]
    try:
        process = subprocess.run(command, input=stdin, capture_output=True, timeout=_TIMEOUT_S, check=True)
    except subprocess.SubprocessError as error:
        raise OSError(f"git {arguments[0]} failed in {directory}") from error
    return os.fsdecode(process.stdout)


TRACKED_FILES = "tracked files"
UNREADABLE = "unreadable"
"""The value of TRACKED_FILES in a repository that git could not read."""

_EXCLUDED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("name", "prompt", "ca_file", "rest_port"), True),
    **dict.fromkeys(("bearer_token", "auth_token", "password", "ice_servers"), True),
    **dict.fromkeys(("connect_timeout_ms", "start_timeout_ms"), True),
}
_LOOPBACK_PORT = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\]):(\d+)")
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")


def compute_fingerprint(source: SuiteFile, data_directory: Path) -> dict[str, str]:
    """`source` has its profile applied. Expectations are absent here: each scenario's hash covers them."""
    components = {
        **_hash_agent_settings(source),
        "agent.prompt": compute_prompt_hash(source),
        "agent script": _hash_source_files(_find_command_scripts(source), source.directory),
        "custom checks": _hash_source_files(_find_check_files(source), source.directory),
        "judge": _hash_judge_settings(source),
    }
    try:
        components[TRACKED_FILES] = hash_tracked_files(source.directory, data_directory)
    except OSError:
        components[TRACKED_FILES] = UNREADABLE
    return {name: digest for name, digest in components.items() if digest}


def list_changed_components(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _hash_agent_settings(source: SuiteFile) -> dict[str, str]:
    agent = source.suite.agent
    # By name only: `source.secrets` also has every variable, and a URL or a model name may come from one.
    credentials = (
        Secrets({})
        .add_request("", source.document.variables)
        .add_request(agent.url, dict(iter_credential_candidates(agent)))
        .add_request("", {name: value for name, value in agent.options.items() if isinstance(value, str)})
    )
    header_credentials = credentials.add_values(*source.secrets.credentials)
    ports = _find_managed_ports(agent)
    hashes = {}
    settings = agent.model_dump(mode="json", exclude_defaults=True, exclude=_EXCLUDED_SETTINGS)
    for name, value in settings.items():
        secrets = header_credentials if name == "headers" else credentials
        text = secrets.verbatim.mask(json.dumps(value, sort_keys=True)).replace(f"{source.directory}/", "")
        for port in ports if name in ("url", "ready_url", "command", "env") else ():
            text = re.sub(rf"(?<!\d){port}(?!\d)", "PORT", text)
        hashes[f"agent.{name}"] = _hash_text(text)
    return hashes


def _find_managed_ports(agent: Agent) -> list[str]:
    """With `command`, the loopback port may be any free one: it does not identify the agent."""
    return _LOOPBACK_PORT.findall(f"{agent.url} {agent.ready_url}") if agent.command else []


def _hash_judge_settings(source: SuiteFile) -> str | None:
    suite = source.suite
    llm = suite.get_llm("judge")
    rubric = build_rubric(suite.judge).version if suite.judge.uses_model(suite.llm) else None
    settings = [rubric, llm and llm.model, *map(_hash_file, suite.judge.documents)]
    return _hash_text(json.dumps(settings)) if any(settings) else None


def _find_command_scripts(source: SuiteFile) -> list[Path]:
    """The scripts that `agent.command` names, which git may not track."""
    command = source.suite.agent.command or []
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        words = str(command).split()
    paths = [source.directory / word for word in words if word.endswith(_SCRIPT_SUFFIXES)]
    modules = [words[index + 1] for index, word in enumerate(words[:-1]) if word == "-m"]
    for module in modules:
        paths += _find_module_files(f"{module}.__main__", [source.directory])
    return paths


def _find_check_files(source: SuiteFile) -> list[Path]:
    suite = source.suite
    scenarios = [suite.resolve_scenario(scenario) for scenario in suite.scenarios if not scenario.draft]
    locations = {
        expect.python.rpartition(":")[0]
        for scenario in scenarios
        for _, expect in scenario.list_expectations()
        if expect.python
    }
    search_path = [source.directory, *map(Path, sys.path)]
    return [
        path
        for location in locations
        for path in (
            [source.directory / location]
            if location.endswith(".py")
            else _find_module_files(location, search_path)
        )
    ]


def _find_module_files(module: str, search_path: list[Path]) -> list[Path]:
    """The files that importing `module` executes. Nothing is imported: the gate runs no user code."""
    parts = module.split(".")
    for directory in search_path:
        stems = [directory.joinpath(*parts[: count + 1]) for count in range(len(parts))]
        candidates = [path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py")]
        if files := [path for path in candidates if path.is_file()]:
            return files
    return []


def _find_local_imports(path: Path, suite_directory: Path) -> Iterator[Path]:
    """The modules beside `path`, or beside the suite, that `path` imports."""
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            search_path, modules = [path.parent, suite_directory], []
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
                search_path = list(path.parents[node.level - 1 : node.level]) if node.level else search_path
            for module in modules:
                yield from _find_module_files(module, search_path)


def _hash_source_files(paths: list[Path], suite_directory: Path) -> str | None:
    """Includes the local Python modules that `paths` import, transitively."""
    pending, hashes = list(paths), {}
    while pending:
        if (path := pending.pop().resolve()) not in hashes:
            hashes[path] = f"{path.name} {_hash_file(path)}"
            pending += _find_local_imports(path, suite_directory) if path.suffix == ".py" else ()
    return _hash_text("\n".join(sorted(hashes.values()))) if hashes else None


def _hash_file(path: Path) -> str:
    try:
        # Git may check the same file out with either line ending.
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return "missing"
