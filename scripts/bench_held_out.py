"""Detection of faults from public reports that the detectors were not tuned on.

Each case is two calls: one with the fault, and a healthy twin with the same script, voice and stimulus. The
suite has default settings and no expectation aimed at a fault.

A fault is CAUGHT if its call has a warn or fail finding about the agent, of a kind that the twin lacks.
Findings about the rig or the neutral expectation do not count. The rig retries a call twice after its own
error. A case with a remaining error is reported separately, and counts in the total as not caught.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from held_out.cases import ROUNDS, VOICE_BY_REPORT, Case
from held_out_agent import prepare_speech

import rig
from rig.record.call import Call, Finding
from rig.workers.agent_process import find_free_port

AGENT_SCRIPT = Path(__file__).resolve().with_name("held_out_agent.py")
VARIANTS = ("faulty", "twin")
EXCLUDED_KINDS = {"rig_slipped", "not_checked", "partial_score", "call_length_ms"}


def select_agent_findings(call: Call) -> list[Finding]:
    return [
        finding
        for finding in call.findings
        if finding.severity in ("warn", "fail") and finding.kind not in EXCLUDED_KINDS
    ]


@dataclass(frozen=True)
class CaseResult:
    case: Case
    faulty: Call
    twin: Call

    @property
    def new_findings(self) -> list[Finding]:
        twin_kinds = {finding.kind for finding in select_agent_findings(self.twin)}
        return [finding for finding in select_agent_findings(self.faulty) if finding.kind not in twin_kinds]

    @property
    def outcome(self) -> Literal["caught", "missed", "error"]:
        if "error" in (self.faulty.verdict, self.twin.verdict):
            return "error"
        return "caught" if self.new_findings else "missed"


def build_scenario(case: Case, variant: str) -> dict[str, Any]:
    return {
        "id": f"{case.report} {variant}",
        "context": {"report": case.report, "variant": variant},
        "turns": case.dialog.turns,
        "severities": {"ended_early": "off"} if case.dialog.allows_hang_up else {},
    }


def run_cases(cases: list[Case], options: argparse.Namespace) -> list[CaseResult]:
    port = find_free_port()
    longest_first = sorted(cases, key=lambda case: -len(case.dialog.turns))
    suite = {
        "agent": {
            "url": f"ws://127.0.0.1:{port}",
            "command": [sys.executable, str(AGENT_SCRIPT), str(port), str(options.round)],
        },
        "concurrency": options.concurrency,
        # This only bounds the run's duration: every finite reply is shorter than 20 s.
        "max_reply_ms": 40_000,
        "expect": [{"call_length_ms": 600_000}],
        "scenarios": [build_scenario(case, variant) for case in longest_first for variant in VARIANTS],
    }
    with tempfile.TemporaryDirectory() as directory:
        suite_path = Path(directory) / f"held-out-{options.round}.yaml"
        suite_path.write_text(json.dumps(suite, indent=1))
        data_directory = options.home or Path(directory) / "home"
        run = rig.run_suite(suite_path, home=data_directory, transcribe=options.transcribe)
    calls = {call.scenario: call for call in run.calls}
    return [CaseResult(case, calls[f"{case.report} faulty"], calls[f"{case.report} twin"]) for case in cases]


def print_case(result: CaseResult) -> None:
    case = result.case
    print(f"{result.outcome.upper():6} {case.report} ({case.symptom}; {VOICE_BY_REPORT[case.report]})")
    if case.adaptation:
        print(f"    adapted: {case.adaptation}")
    for variant, call in zip(VARIANTS, (result.faulty, result.twin), strict=True):
        for finding in call.findings:
            marker = "+" if call is result.faulty and finding in result.new_findings else " "
            print(f"  {marker} {variant:6} {finding.severity} {finding.kind}: {finding.message}")
        for retry in call.retries:
            print(f"    {variant:6} retried after {retry.kind}: {retry.message}")


def print_summary(round_number: int, results: list[CaseResult]) -> None:
    caught_by_symptom = defaultdict(list)
    for result in results:
        caught_by_symptom[result.case.symptom].append(result.outcome == "caught")
    print("\nBy symptom:")
    for symptom, caught in sorted(caught_by_symptom.items()):
        print(f"  {sum(caught)}/{len(caught)} {symptom}")

    print("\nFalse findings on twins:")
    worst_severities = Counter()
    for result in results:
        findings = select_agent_findings(result.twin)
        for finding in findings:
            print(f"  {result.case.report}: {finding.severity} {finding.kind}: {finding.message}")
        if findings:
            worst_severities["fail" if result.twin.verdict == "fail" else "warn"] += 1

    outcomes = Counter(result.outcome for result in results)
    symptom_count = sum(all(caught) for caught in caught_by_symptom.values())
    retry_count = sum(len(result.faulty.retries) + len(result.twin.retries) for result in results)
    print(f"\nRound {round_number}: caught {outcomes['caught']}/{len(results)} reports")
    print(f"Distinct symptoms with every report caught: {symptom_count}/{len(caught_by_symptom)}")
    print(f"Twins: {worst_severities['fail']} failed and {worst_severities['warn']} warned of {len(results)}")
    print(f"Rig errors: {retry_count} retries, {outcomes['error']} cases unresolved")
    if unresolved := [result.case.report for result in results if result.outcome == "error"]:
        print("Repeat them with: --only", *unresolved)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("round", type=int, choices=sorted(ROUNDS))
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="substrings of report ids or symptoms")
    parser.add_argument("--home", type=Path, help="a data directory in which to keep the run")
    parser.add_argument("--concurrency", type=int, default=24)
    parser.add_argument("--prepare", action="store_true", help="cache the agent's speech and make no calls")
    parser.add_argument("--no-transcribe", dest="transcribe", action="store_false", help="skip ASR")
    return parser


def main() -> None:
    parser = build_parser()
    options = parser.parse_args()
    cases = ROUNDS[options.round]
    if options.only:
        cases = [
            case for case in cases if any(text in f"{case.report} {case.symptom}" for text in options.only)
        ]
        if not cases:
            parser.error(f"--only {options.only} matches no report id or symptom in round {options.round}")
    print(f"Round {options.round}: {prepare_speech(options.round)} agent utterances are cached", flush=True)
    if options.prepare:
        return
    started_at = time.monotonic()
    results = run_cases(cases, options)
    for result in results:
        print_case(result)
    print_summary(options.round, results)
    print(f"Duration: {time.monotonic() - started_at:.0f} s")


if __name__ == "__main__":
    main()
