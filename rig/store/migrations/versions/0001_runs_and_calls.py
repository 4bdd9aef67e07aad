"""Runs and calls."""

from alembic import op
from sqlalchemy import Column, DateTime, ForeignKey, Integer, String, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        Column("id", String, primary_key=True),
        *(
            Column(name, String, nullable=False)
            for name in ("suite", "agent", "transport", "reason", "status", "verdict")
        ),
        Column("started_at", DateTime(timezone=True), nullable=False),
        *(Column(name, Text, nullable=False) for name in ("suite_text", "record")),
    )
    op.create_index("runs_by_time", "runs", ["started_at"])
    op.create_table(
        "calls",
        Column("id", String, primary_key=True),
        Column("run_id", String, ForeignKey("runs.id"), nullable=False),
        Column("position", Integer, nullable=False),
        *(Column(name, String, nullable=False) for name in ("scenario", "scenario_hash", "verdict")),
        Column("record", Text, nullable=False),
    )
    op.create_index("calls_by_run", "calls", ["run_id", "position"], unique=True)
