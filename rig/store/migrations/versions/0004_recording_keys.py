"""Add recording keys, to deduplicate a recording whose call is keyed by its transcript."""

from alembic import op
from sqlalchemy import Column, String

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("production", Column("recording_key", String))
    op.create_index("production_by_recording", "production", ["recording_key"])
