"""Add the columns and tables for history and gate queries. The store derives them from the records."""

from alembic import op
from sqlalchemy import Boolean, Column, DateTime, ForeignKey, String, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for name in ("git_commit", "label", "track"):
        op.add_column("runs", Column(name, String))
    op.add_column("runs", Column("imported", Boolean))
    op.add_column("runs", Column("active_at", DateTime(timezone=True)))
    op.create_index("runs_by_status", "runs", ["status"])
    op.create_index("runs_by_commit", "runs", ["git_commit"])
    op.create_index("runs_by_label", "runs", ["label"])
    op.create_index("calls_by_verdict", "calls", ["run_id", "verdict"])
    op.create_table(
        "digests",
        Column("call_id", String, ForeignKey("calls.id"), primary_key=True),
        *(Column(name, String, nullable=False) for name in ("run_id", "scenario", "scenario_hash")),
        *(Column(name, Text, nullable=False) for name in ("cell", "standing")),
        Column("at", DateTime(timezone=True), nullable=False),
    )
    op.create_index("digests_by_run", "digests", ["run_id", "scenario_hash"])
    op.create_table(
        "results",
        Column("run_id", String, ForeignKey("runs.id"), primary_key=True),
        *(Column(name, String, primary_key=True) for name in ("scenario_hash", "scenario")),
        *(Column(name, String, nullable=False) for name in ("track", "shape")),
        Column("at", DateTime(timezone=True), nullable=False),
        *(Column(name, Boolean, nullable=False) for name in ("is_finished", "dirty")),
        *(Column(name, String) for name in ("git_commit", "label", "prompt_hash")),
        Column("tally", Text, nullable=False),
    )
    op.create_index(
        "results_by_shape",
        "results",
        ["track", "scenario_hash", "shape", "at", "git_commit", "dirty", "label"],
    )
