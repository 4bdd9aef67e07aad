"""Loads, parses or runs the manual's examples, so that they stay consistent with the code."""

import ast
import inspect
import json
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from typer.main import get_command

from rig.cli.main import app
from rig.config import read_settings
from rig.judge.llm.calibration_case import load_labelled_set
from rig.runner.plan import make_plan
from rig.suite.loader import load_suite
from tests.support.chat_agent import serve_chat_agent

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
ROOT_COMMAND = get_command(app)


def find_code_blocks(language, page):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


def collect_examples(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(find_code_blocks(language, page))
    ]


@pytest.fixture
def example(request, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", request.param):
        monkeypatch.setenv(name, "https://example.com/hook" if "URL" in name else "0123456789abcdef")
    return request.param


@pytest.mark.parametrize("example", collect_examples("yaml"), indirect=True)
def test_yaml_example_loads(write_suite, example):
    data = YAML(typ="safe", pure=True).load(example)
    if "calls" in data:
        write_suite("Be brief.", "prompt.md")
        assert load_labelled_set(write_suite(example))
    elif {"agent", "scenarios"} <= data.keys():
        assert make_plan(load_suite(write_suite(example))).calls
    else:
        assert load_suite(write_suite(json.dumps(complete_suite(data))))


def complete_suite(fragment):
    suite = {"expect": [fragment]} if "order" in fragment else {"expect": [{"says": "hello"}]} | fragment
    scenarios = [
        scenario
        if {"replay", "persona", "answers"} & scenario.keys()
        else {"turns": [{"say": "Hi"}]} | scenario
        for scenario in suite.get("scenarios", [{"id": "a"}])
    ]
    return suite | {"agent": {"url": "ws://127.0.0.1:1"} | suite.get("agent", {}), "scenarios": scenarios}


@pytest.mark.parametrize("example", collect_examples("toml"), indirect=True)
def test_toml_example_loads(write_suite, example):
    data = tomllib.loads(example)
    is_pyproject = "tool" in data or "entry-points" in data.get("project", {})
    assert is_pyproject or read_settings(write_suite(example, "rig.toml"))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_example_suite_loads(path):
    assert make_plan(load_suite(path)).calls


@pytest.mark.parametrize("code", collect_examples("py|python"))
def test_python_example_matches_api_signatures(code):
    nodes, names = list(ast.walk(ast.parse(code))), {}
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "the example", "exec"), names)
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if (callee := ast.unparse(call.func)).partition(".")[0] in names:
            keywords = {keyword.arg: None for keyword in call.keywords}
            inspect.signature(eval(callee, names)).bind(*call.args, **keywords)


def test_text_only_python_examples_run(write_suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calls").mkdir()
    write_suite(find_code_blocks("json", ROOT / "docs/production.md")[0], "calls/4711.json")
    with serve_chat_agent(lambda _: "Which drink?") as (agent, _):
        scenario = {"id": "combo", "turns": [{"say": "A combo."}], "expect": [{"says": "drink"}]}
        write_suite(json.dumps({"agent": agent, "scenarios": [scenario]}))
        namespace = {}
        for page in ("python", "python", "compare", "production", "quality", "privacy"):
            exec(find_code_blocks("py|python", ROOT / f"docs/{page}.md")[0], namespace)
    assert namespace["forgotten"].calls


def resolve_command(arguments):
    """Return the command that the arguments after `rig` select, and the remaining arguments."""
    command = ROOT_COMMAND
    while arguments and hasattr(command, "commands") and arguments[0][0].islower():
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


@pytest.mark.parametrize("page", [*PAGES, ROOT / "docs/github-workflow.yml"], ids=lambda page: page.stem)
def test_documented_command_line_parses(page):
    script = "".join(find_code_blocks("sh|bash|console", page)) if page.suffix == ".md" else page.read_text()
    for line in re.findall(r"(?:^|[ (])rig ([^|&>)\n]*)", re.sub(r"#.*|\\\n", "", script), re.MULTILINE):
        command, arguments = resolve_command(shlex.split(line))
        command.make_context("rig", arguments)


def test_mentioned_options_exist():
    sources = [path for pattern in ("*.py", "*.html", "*.yaml") for path in (ROOT / "rig").rglob(pattern)]
    unknown = []
    for path in (*PAGES, *sources, *(ROOT / "configs").glob("*.yaml")):
        for mention in re.findall(r"(?:`|<code>|then: )rig ([^`<\"\n]*)", path.read_text()):
            command, arguments = resolve_command(mention.split())
            options = {"--help", *(name for parameter in command.params for name in parameter.opts)}
            mentioned_options = re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(arguments))
            unknown += [(path.name, mention) for name in mentioned_options if name not in options]
    assert unknown == []


def test_reference_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/make_reference.py"))
    assert script["PAGE"].read_text() == script["render_reference"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
