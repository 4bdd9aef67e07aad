"""Add the production call table and its full-text index. Older stores have no production calls."""

from alembic import op
from sqlalchemy import Boolean, Column, DateTime, ForeignKey, Integer, String, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    required = ("run_id", "key", "format", "agent", "verdict", "ended_by", "ended_reason")
    flags = ("is_handed_off", "has_wrong_answers", "has_audio", "is_pending", "is_forgotten")
    op.create_table(
        "production",
        Column("number", Integer, primary_key=True),
        Column("call_id", String, ForeignKey("calls.id"), nullable=False),
        *(Column(name, String, nullable=False) for name in required),
        *(Column(name, String) for name in ("vendor_id", "caller_number", "rating")),
        Column("started_at", DateTime(timezone=True), nullable=False),
        Column("duration_ms", Integer),
        *(Column(name, Boolean, nullable=False) for name in flags),
        *(Column(name, Text, nullable=False) for name in ("findings", "latencies_ms")),
    )
    op.create_index("production_by_call", "production", ["call_id"], unique=True)
    op.create_index("production_by_key", "production", ["key"], unique=True)
    op.create_index("production_by_vendor_id", "production", ["vendor_id"])
    op.create_index("production_by_time", "production", ["started_at"])
    op.create_index("production_by_agent", "production", ["agent", "started_at"])
    op.create_index("production_by_caller", "production", ["caller_number"])
    op.create_index("production_by_pending", "production", ["is_pending"])
    if op.get_bind().dialect.name == "sqlite":
        op.execute("CREATE VIRTUAL TABLE spoken USING fts5(words, tokenize='ascii')")
    else:
        op.execute("CREATE TABLE spoken (rowid integer PRIMARY KEY, words tsvector NOT NULL)")
        op.execute("CREATE INDEX spoken_by_word ON spoken USING gin (words)")
