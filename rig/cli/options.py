"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from rig.errors import BadInput

SuitePath = Annotated[Path, Argument(help="A suite's YAML file.")]
RunId = Annotated[str, Argument(help="A run's id, a suffix of one, a label, or `last`.")]
AgentUrl = Annotated[str | None, Option(metavar="URL", help="Call this URL instead of the suite's.")]
Only = Annotated[list[str] | None, Option(metavar="ID...", help="Only these scenarios.")]
Tags = Annotated[list[str] | None, Option("--tag", metavar="TAG", help="Only scenarios with this tag.")]
Seed = Annotated[int | None, Option(metavar="N", help="Use this seed instead of the suite's.")]
Profile = Annotated[str | None, Option(metavar="NAME", help="Give the agent this profile's parameters.")]
Label = Annotated[str | None, Option(metavar="TEXT", help="Name the version under test.")]
CommitFilter = Annotated[
    str | None, Option(metavar="REV", help="Only runs at this git commit, tag or branch.")
]
LabelFilter = Annotated[str | None, Option(metavar="TEXT", help="Only runs with this label.")]
Repeat = Annotated[int | None, Option(metavar="K", help="Make each call this many times.")]
SuiteOverride = Annotated[
    Path | None,
    Option(metavar="FILE", help="Take the agent and the scenarios from here. An imported run needs it."),
]
Concurrency = Annotated[int | None, Option(metavar="N", help="The number of concurrent calls.")]
Cluster = Annotated[
    str | None, Option(metavar="ADDRESS", help="Make the calls on the workers of this Dask scheduler.")
]
NoTranscribe = Annotated[bool, Option("--no-transcribe", help="Measure timing only; skip transcription.")]
JsonPath = Annotated[
    Path | None, Option("--json", metavar="FILE", help="Write the result here; - is stdout.")
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show every call's transcript.")]
MaxCalls = Annotated[int, Option(min=2, metavar="N", help="Stop before making more calls than this.")]
JunitPath = Annotated[Path | None, Option("--junit", metavar="FILE", help="Write JUnit XML here.")]
HtmlPath = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Write an HTML report with audio here.")
]
MarkdownPath = Annotated[
    Path | None, Option("--markdown", metavar="FILE", help="Write a summary for a pull request here.")
]


def get_scenario_ids(only: list[str] | None, context: Context) -> list[str]:
    """Return the ids given to `--only`, which takes every argument that follows it."""
    if context.args and not only:
        raise BadInput(
            f"this command takes one suite, but was also given {context.args[0]!r}. Run each in turn."
        )
    return [*(only or []), *context.args]
