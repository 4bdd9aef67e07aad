"""The `rig_call` fixture, and the mapping from a scenario's outcome to a pytest result.

The fixture itself is synchronous, so it works with any plugin that runs tests on asyncio.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NoReturn

import pytest

from rig.api import get_agent_overrides
from rig.api.interactive import OpenCall, open_call
from rig.errors import BadInput
from rig.pytest_plugin import RUN_PROPERTY, WARNING_PROPERTY
from rig.record import Run
from rig.record.call import NEEDS_REVIEW
from rig.report.call import describe_call
from rig.report.ci import ScenarioOutcome, get_scenario_outcomes, render_as_text

MAX_EVIDENCE_LENGTH = 20_000


def report_outcome(test: pytest.Item, outcome: ScenarioOutcome) -> None:
    if outcome.result.verdict in ("fail", "error"):
        fail_test(test, outcome)
    if outcome.is_known_failure:
        raise pytest.xfail.Exception(outcome.reason, pytrace=False)
    if not outcome.is_clean:
        # Not a Python warning, which `-W error` would make a failure that `rig run` does not see.
        test.user_properties.append((WARNING_PROPERTY, outcome.reason))


def fail_test(test: pytest.Item, outcome: ScenarioOutcome) -> NoReturn:
    parts = [outcome.reason, outcome.format_evidence(MAX_EVIDENCE_LENGTH, with_transcript=True)]
    if any(call.has_finding(NEEDS_REVIEW) for call in outcome.calls):
        run_id = dict(test.user_properties).get(RUN_PROPERTY, "last")
        parts.append(f"A forbidden phrase is inconclusive. Listen and decide with `rig review {run_id}`.")
    pytest.fail("\n\n".join(parts), pytrace=False)


_NEEDS_ASYNCIO_MESSAGE = (
    "rig_call needs asyncio. Under anyio, give the test an `anyio_backend` fixture that returns 'asyncio'."
)


class CallFactory:
    def __init__(self, test: pytest.Item) -> None:
        self._test = test

    @asynccontextmanager
    async def __call__(
        self, to: str | Path | Mapping[str, Any] | None = None, *, check: bool = True, **settings: Any
    ) -> AsyncIterator[OpenCall]:
        """Like `open_call`. If `check` is true, a `fail` or `error` verdict fails the test."""
        __tracebackhide__ = True
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise pytest.fail.Exception(_NEEDS_ASYNCIO_MESSAGE, pytrace=False) from None
        call = None
        try:
            async with open_call(self._resolve_target(to), **self._apply_options(settings)) as call:
                yield call
        except BaseException:
            if call:
                self._attach_transcripts(call.run)
            raise
        finally:
            if call:
                self._test.user_properties.append((RUN_PROPERTY, call.run.id))
        if check:
            report_outcome(self._test, *get_scenario_outcomes(call.run))
        self._attach_transcripts(call.run)

    def _resolve_target(self, to: str | Path | Mapping[str, Any] | None) -> str | Path | Mapping[str, Any]:
        if not (to := to or self._test.config.option.rig_agent):
            raise BadInput(
                "rig_call has no agent to call. Give it a suite or a URL, or run with --rig-agent URL."
            )
        return to if isinstance(to, Mapping) or "://" in str(to) else self._test.path.parent / to

    def _apply_options(self, settings: dict[str, Any]) -> dict[str, Any]:
        option, settings = self._test.config.option, {"id": self._test.name, **settings}
        if option.rig_profile:
            settings["profile"] = option.rig_profile
        if option.rig_agent:
            settings["agent"] = get_agent_overrides({"agent": settings.get("agent")}) | {
                "url": option.rig_agent
            }
        if option.rig_seed is not None:
            settings["seed"] = option.rig_seed
        return settings

    def _attach_transcripts(self, run: Run) -> None:
        """Attach the transcripts, which pytest prints if the test fails."""
        for call in run.calls:
            self._test.add_report_section(
                "call", "voicerig", render_as_text(describe_call(call, with_transcript=True)) + "\n"
            )
