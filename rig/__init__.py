"""voicerig: phone a voice agent as its real callers do."""

import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING

# onnxruntime sends telemetry by default, and reads this variable only on its first import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from rig.api import run_suite as run_suite
    from rig.api import run_suite_async as run_suite_async
    from rig.api.interactive import CallOver as CallOver
    from rig.api.interactive import Reply as Reply
    from rig.api.interactive import open_call as open_call
    from rig.cases.exporting import export_cases as export_cases
    from rig.cases.from_call import from_call as from_call
    from rig.cases.importing import import_cases as import_cases
    from rig.cases.reports import from_reports as from_reports
    from rig.errors import BadInput as BadInput
    from rig.errors import RigError as RigError
    from rig.experiments.reevaluation import judge_run as judge_run
    from rig.hooks import CallSetup as CallSetup
    from rig.lint.linter import lint_prompt as lint_prompt
    from rig.lint.linter import lint_text as lint_text
    from rig.loadtest.api import run_load as run_load
    from rig.loadtest.api import run_load_async as run_load_async
    from rig.observer import Observer as Observer
    from rig.production.api import import_calls as import_calls
    from rig.production.erasure import forget_calls as forget_calls
    from rig.record import Call as Call
    from rig.record import Finding as Finding
    from rig.record import Run as Run
    from rig.record import Turn as Turn
    from rig.store.store import Store as Store
    from rig.watch.operations import operations_report as operations_report

_EXPORTS_BY_MODULE = {
    "rig.cases.exporting": ("export_cases",),
    "rig.cases.from_call": ("from_call",),
    "rig.cases.importing": ("import_cases",),
    "rig.cases.reports": ("from_reports",),
    "rig.errors": ("BadInput", "RigError"),
    "rig.record": ("Call", "Finding", "Run", "Turn"),
    "rig.api": ("run_suite", "run_suite_async"),
    "rig.api.interactive": ("CallOver", "Reply", "open_call"),
    "rig.production.erasure": ("forget_calls",),
    "rig.hooks": ("CallSetup",),
    "rig.production.api": ("import_calls",),
    "rig.experiments.reevaluation": ("judge_run",),
    "rig.lint.linter": ("lint_prompt", "lint_text"),
    "rig.loadtest.api": ("run_load", "run_load_async"),
    "rig.observer": ("Observer",),
    "rig.store.store": ("Store",),
    "rig.watch.operations": ("operations_report",),
}
if not TYPE_CHECKING:  # type checkers use the imports above
    __all__ = sorted(name for names in _EXPORTS_BY_MODULE.values() for name in names)


def __getattr__(name: str) -> object:
    """Import each public name on first use, to keep the command line's start-up fast."""
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return resolve_name(f"{module}:{name}")
    raise AttributeError(f"module 'rig' has no attribute {name!r}")
