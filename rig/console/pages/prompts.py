"""The prompt editor, which highlights lint findings as the user types."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastapi import HTTPException
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from rig.console.project import Project
from rig.console.web import Page, ProjectDependency, Visit
from rig.errors import BadInput
from rig.lint.linter import lint_text, read_prompt_file
from rig.record.judgement import AXES, LintLevel, LintResult
from rig.suite.writer import ChangedOnDisk, Rewrite, save_files

_PROMPT_SUFFIXES = (".md", ".txt", ".xml", ".prompt", ".j2", ".jinja")

page = Page("Prompts", "/prompts", "pencil")


class LintRequest(BaseModel):
    text: str
    suite: str | None = None
    """The suite whose tools and judge the linter uses."""
    level: LintLevel = "embeddings"


class PromptFile(BaseModel):
    text: str = Field(max_length=1_000_000)
    """With LF line endings. Saving restores the file's own line endings."""
    version: str
    """The hash of the file when it was read."""


class _SuiteReference(NamedTuple):
    suite: str
    has_judge: bool


@page.api.post("/lint")
def lint_prompt(project: ProjectDependency, request: LintRequest) -> LintResult:
    """The result, as from `rig lint --json`, with offsets into the submitted text."""
    suite = project.suite(request.suite, to_edit=True) if request.suite else None
    return lint_text(request.text, suite=suite, level=request.level)


@page.api.get("/prompt")
def get_prompt(project: ProjectDependency, path: str) -> PromptFile:
    """A file that a suite names as a prompt, or a text file with `prompt` in its path."""
    return _to_prompt_file(read_prompt_file(_resolve_prompt_path(project, path)))


@page.api.put("/prompt")
def save_prompt(project: ProjectDependency, path: str, edited: PromptFile) -> PromptFile:
    """Save the prompt. Returns 409, and writes nothing, if the file has changed since `version`."""
    file = _resolve_prompt_path(project, path)
    old = read_prompt_file(file)
    line_ending = "\r\n" if old.count("\r\n") * 2 > old.count("\n") else "\n"
    new = _to_prompt_file(edited.text).text.replace("\n", line_ending)
    if _to_prompt_file(old).version == edited.version:
        with suppress(ChangedOnDisk):
            save_files([Rewrite(file, old, new)])
            return _to_prompt_file(new)
    raise HTTPException(409, f"{path} has changed on disk since it was opened, so nothing was written.")


@page.html.get("/prompts")
def render_editor(visit: Visit, path: str | None = None, suite: str | None = None) -> HTMLResponse:
    """An empty `path` opens an editor with no file."""
    prompts = _find_prompts(visit.project)
    path = next(iter(prompts), "") if path is None else path
    references = prompts.get(path, [])
    selected_reference = next(
        (reference for reference in references if reference.suite == suite), next(iter(references), None)
    )
    file = get_prompt(visit.project, path) if path else None
    return visit.render(
        "prompts.html",
        prompts=prompts,
        path=path,
        file=file,
        users=references,
        user=selected_reference,
        axes=AXES,
    )


def _to_prompt_file(text: str) -> PromptFile:
    return PromptFile(text=text.replace("\r\n", "\n"), version=hashlib.sha256(text.encode()).hexdigest())


def _resolve_prompt_path(project: Project, path: str) -> Path:
    file = project.inside(path)
    if project.get_relative_path(file) not in _find_prompts(project):
        raise HTTPException(
            404, f"{path} is not a prompt of this project. Name it in a suite's `agent.prompt`."
        )
    return file


def _find_prompts(project: Project) -> dict[str, list[_SuiteReference]]:
    """Map each prompt's project path to the suites that reference it. Referenced prompts come first."""
    references: dict[str, list[_SuiteReference]] = {}
    for name in project.list_suite_paths():
        with suppress(BadInput):  # the suite's page reports the error
            source = project.suite(name, to_edit=True)
            for path in (
                source.suite.agent.prompt,
                *(profile.prompt for profile in source.suite.profiles.values()),
            ):
                if prompt := project.get_relative_path(path):
                    references.setdefault(prompt, []).append(
                        _SuiteReference(name, bool(source.suite.get_llm("judge")))
                    )
    for prompt in sorted(filter(None, map(project.get_relative_path, project.walk_files(_PROMPT_SUFFIXES)))):
        if "prompt" in prompt.lower() and prompt.lower().endswith(_PROMPT_SUFFIXES):
            references.setdefault(prompt, [])
    return references
