"""Add assessments, cached daily aggregates and operations reports."""

from alembic import op
from sqlalchemy import Boolean, Column, DateTime, ForeignKey, Integer, LargeBinary, String, Text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("production", Column("changes", Integer, nullable=False, server_default="0"))
    op.create_index("production_by_change", "production", ["started_at", "changes", "number"])
    op.create_table(
        "assessments",
        Column("number", Integer, ForeignKey("production.number"), primary_key=True, autoincrement=False),
        *(Column(name, Integer, nullable=False) for name in ("changes", "draw")),
        *(Column(name, String, nullable=False) for name in ("rules", "words")),
        Column("has_request", Boolean, nullable=False),
        *(Column(name, Boolean) for name in ("asks_for_person", "announces_transfer")),
        Column("intents", Text, nullable=False),
        *(Column(name, String) for name in ("judged_words", "model", "topics_basis", "documents_basis")),
        Column("topic", String),
        *(Column(name, Integer) for name in ("mood_at_start", "mood_at_end", "supported")),
        Column("unsupported", Text),
    )
    op.create_table(
        "quality_days",
        Column("start", DateTime(timezone=True), primary_key=True),
        Column("stamp", String, nullable=False),
        Column("counts", Text, nullable=False),
        Column("latencies_ms", LargeBinary, nullable=False),
    )
    op.create_table(
        "reports",
        Column("id", String, primary_key=True),
        Column("made_at", DateTime(timezone=True), nullable=False),
        Column("scheduled_period", String),
        Column("record", Text, nullable=False),
        Column("spreadsheet", LargeBinary, nullable=False),
    )
    op.create_index("reports_by_schedule", "reports", ["scheduled_period"], unique=True)
    op.create_table(
        "report_requests",
        Column("number", Integer, primary_key=True),
        Column("at", DateTime(timezone=True), nullable=False),
    )
