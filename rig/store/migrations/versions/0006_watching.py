"""Add the watcher's persisted state, alerts and the outbox."""

from alembic import op
from sqlalchemy import Column, DateTime, ForeignKey, Integer, String, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "watch_memory",
        *(Column(name, String, primary_key=True) for name in ("kind", "name")),
        Column("record", Text, nullable=False),
    )
    op.create_table(
        "alerts",
        Column("number", Integer, primary_key=True),
        Column("at", DateTime(timezone=True), nullable=False),
        *(Column(name, String, nullable=False) for name in ("kind", "topic")),
        *(Column(name, Text, nullable=False) for name in ("title", "body")),
        Column("report_id", String),
    )
    op.create_table(
        "outbox",
        Column("alert", Integer, ForeignKey("alerts.number"), primary_key=True),
        Column("channel", String, primary_key=True),
        Column("state", String, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("next_at", DateTime(timezone=True), nullable=False),
        Column("problem", Text),
    )
    op.create_index("outbox_by_state", "outbox", ["state"])
