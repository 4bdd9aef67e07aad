"""Comparing runs that are in the store."""

from collections.abc import Sequence

from rig.analysis.alignment import summarize_run
from rig.analysis.compare import build_comparison
from rig.record import Run
from rig.record.comparison import Comparison
from rig.store.store import Store


def compare_runs(store: Store, runs: Sequence[str]) -> Comparison:
    """`runs` are ids, labels or `last`, with the baseline first. The analysis text is rule-based."""
    ids = [store.resolve_run_id(name) for name in runs]
    return build_comparison(
        [summarize_run(store.load(run, with_calls=False), store.load_call_records(run)) for run in ids]
    )


def find_llm_judged_run(comparison: Comparison, store: Store) -> Run | None:
    """Return the last compared run that used an LLM judge and was not imported from an archive."""
    judged = (
        store.load(compared_run.run, with_calls=False)
        for compared_run in comparison.runs[::-1]
        if "judge" in compared_run.models
    )
    return next((run for run in judged if not run.imported), None)
