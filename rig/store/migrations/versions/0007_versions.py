"""The agent version that each result belongs to. It stays null for runs that recorded no fingerprint."""

from alembic import op
from sqlalchemy import Column, String

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("results", Column("version", String))
    op.create_index("results_by_version", "results", ["track", "version", "scenario_hash", "shape", "at"])
