"""Time importing, loading, editing and exporting a suite with many scenarios.

python scripts/bench_cases.py [--cases 5000]
"""

import argparse
import json
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from rig.cases.edits import replace_scenario
from rig.cases.exporting import export_cases
from rig.cases.importing import import_cases
from rig.cases.listing import read_cases
from rig.cases.reports import from_reports
from rig.suite.loader import load_suite

BRAND = "projects/p/locations/global/brands/b"


def build_case(number):
    turns = [
        {"userTextInput": f"Bowl {number}, and {turn} eggs.", "exampleAgentResponse": "Is that all?"}
        for turn in range(3)
    ]
    return {
        "name": f"{BRAND}/evaluationCases/case-{number}",
        "displayName": f"Case {number}",
        "evaluationMatchers": [f"{BRAND}/evaluationMatchers/bowl-{number}"],
        "staticTextTurnCase": {"textTurns": turns},
    }


def build_matcher(number):
    name = f"{BRAND}/evaluationMatchers/bowl-{number}"
    return {"name": name, "agentUtteranceStringMatcher": {"contains": f"bowl {number}"}}


def run_timed(name, job):
    start, cpu_start = time.perf_counter(), time.process_time()
    result = job()
    print(f"{name:34}{time.perf_counter() - start:7.2f} s  ({time.process_time() - cpu_start:.2f} s of CPU)")
    return result


def main(case_count, directory):
    suite, dataset, matchers, reports = (directory / name for name in ("s.yaml", "d.json", "m.json", "r.csv"))
    suite.write_text("agent: {url: ws://127.0.0.1:7860/ws}  # a comment\n")
    cases = list(map(build_case, range(case_count)))
    dataset.write_text(json.dumps([{"name": f"{BRAND}/evaluationDatasets/all", "evaluationCases": cases}]))
    matchers.write_text(json.dumps(list(map(build_matcher, range(case_count)))))
    reports.write_text(
        "question,wrong_answer\n" + "".join(f"Is {n} free?,It is.\n" for n in range(case_count))
    )

    assert len(run_timed("import the cases", lambda: import_cases([dataset], suite)).drafts) == case_count
    assert (
        len(run_timed("import their matchers", lambda: import_cases([matchers], suite)).completed)
        == case_count
    )
    assert (
        len(run_timed("import the cases again", lambda: import_cases([dataset], suite)).unchanged)
        == case_count
    )
    run_timed("load the suite", lambda: load_suite(suite))
    listing = run_timed("list it", lambda: read_cases(suite))
    scenario = listing.scenarios[case_count // 2]
    edited = scenario.written | {"description": "Edited."}
    run_timed("edit one scenario", lambda: replace_scenario(suite, listing.version, scenario.id, edited))
    run_timed("export for Google", lambda: export_cases(suite, "google"))
    run_timed("export as ours", lambda: export_cases(suite))
    assert (
        len(run_timed("import reports", lambda: from_reports([reports], directory / "w.yaml")).added)
        == case_count
    )
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{case_count:,} cases in {suite.stat().st_size / 1e6:.1f} MB, and {peak_mb:.0f} MB of memory at most"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    with TemporaryDirectory() as scratch:
        main(parser.parse_args().cases, Path(scratch))
