"""Progress callbacks for a run."""

from __future__ import annotations  # inspect.signature must not evaluate names imported for type checking

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from rig.record import Call, Run
    from rig.record.metrics import LoadResult


class Observer:
    """Receives a run's progress. Override the methods that you need; each should return quickly."""

    def preparing(self, what: str) -> None:
        """`what` describes the current work while no call is live."""

    def calls_begin(self, total: int, concurrency: int) -> None: ...

    def call_began(self, call_id: str, scenario: str) -> None: ...

    def spoke(self, call_id: str, speaker: Literal["caller", "agent"], text: str) -> None:
        """A provisional transcript, sent only at concurrency 1. It is sent again if the reply continues."""

    def call_ended(self, call: Call) -> None:
        """`call` has been judged and stored."""

    def load_measured(self, so_far: LoadResult) -> None:
        """Called about once a second during a load test."""

    def run_ended(self, run: Run) -> None:
        """Also called if the run was interrupted."""
