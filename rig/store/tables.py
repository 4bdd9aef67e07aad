"""The database schema. `runs` and `calls` hold complete JSON records, from which most rows are derived.

The quality tables and the watcher's tables contain no transcript text, and the latter no secrets.
"""

from sqlalchemy import (
    Boolean,
    Column,
    DateTime,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
)

REVISIONS = ("0001", "0002", "0003", "0004", "0005", "0006", "0007")
"""The migrations in order. These tables match the last one."""
DERIVED_SINCE = "0002"
"""Derived rows are recomputed when a store older than this revision is migrated."""

PRODUCTION = "production"
"""The transport of a run of production calls: an import, or its re-evaluation."""

metadata = MetaData()

runs = Table(
    "runs",
    metadata,
    Column("id", String, primary_key=True),
    Column("suite", String, nullable=False),
    Column("agent", String, nullable=False),
    Column("transport", String, nullable=False),
    Column("reason", String, nullable=False),
    Column("status", String, nullable=False),
    Column("verdict", String, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("suite_text", Text, nullable=False),
    Column("record", Text, nullable=False),
    Column("git_commit", String),
    Column("label", String),
    Column("imported", Boolean),
    Column("track", String),
    Column("active_at", DateTime(timezone=True)),
    Index("runs_by_time", "started_at"),
    Index("runs_by_status", "status"),
    Index("runs_by_commit", "git_commit"),
    Index("runs_by_label", "label"),
)
"""`track` is the history key: a hash of agent, transport and profile. Null if the run is not gated."""

calls = Table(
    "calls",
    metadata,
    Column("id", String, primary_key=True),
    Column("run_id", String, ForeignKey("runs.id"), nullable=False),
    Column("position", Integer, nullable=False),
    Column("scenario", String, nullable=False),
    Column("scenario_hash", String, nullable=False),
    Column("verdict", String, nullable=False),
    Column("record", Text, nullable=False),
    Index("calls_by_run", "run_id", "position", unique=True),
    Index("calls_by_verdict", "run_id", "verdict"),
)

digests = Table(
    "digests",
    metadata,
    Column("call_id", String, ForeignKey("calls.id"), primary_key=True),
    Column("run_id", String, nullable=False),
    Column("scenario", String, nullable=False),
    Column("scenario_hash", String, nullable=False),
    Column("cell", Text, nullable=False),
    Column("standing", Text, nullable=False),
    Column("at", DateTime(timezone=True), nullable=False),
    Index("digests_by_run", "run_id", "scenario_hash"),
)
"""One call summary per call, for aggregation without parsing records.

`standing` is the call outcome. `at` is the run's `active_at` when the call was stored."""

results = Table(
    "results",
    metadata,
    Column("run_id", String, ForeignKey("runs.id"), primary_key=True),
    Column("scenario_hash", String, primary_key=True),
    Column("scenario", String, primary_key=True),
    Column("track", String, nullable=False),
    Column("shape", String, nullable=False),
    Column("at", DateTime(timezone=True), nullable=False),
    Column("is_finished", Boolean, nullable=False),
    Column("git_commit", String),
    Column("dirty", Boolean, nullable=False),
    Column("label", String),
    Column("prompt_hash", String),
    Column("tally", Text, nullable=False),
    Column("version", String),
    Index("results_by_version", "track", "version", "scenario_hash", "shape", "at"),
    Index("results_by_shape", "track", "scenario_hash", "shape", "at", "git_commit", "dirty", "label"),
)
"""One row per scenario of each ended, gated run. `tally` has the outcome counts; `shape` is their hash."""

production = Table(
    "production",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("call_id", String, ForeignKey("calls.id"), nullable=False),
    Column("run_id", String, nullable=False),
    Column("key", String, nullable=False),
    Column("vendor_id", String),
    Column("format", String, nullable=False),
    Column("agent", String, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("caller_number", String),
    Column("duration_ms", Integer),
    Column("verdict", String, nullable=False),
    Column("findings", Text, nullable=False),
    Column("latencies_ms", Text, nullable=False),
    Column("rating", String),
    Column("ended_by", String, nullable=False),
    Column("ended_reason", String, nullable=False),
    Column("is_handed_off", Boolean, nullable=False),
    Column("has_wrong_answers", Boolean, nullable=False),
    Column("has_audio", Boolean, nullable=False),
    Column("is_pending", Boolean, nullable=False),
    Column("is_forgotten", Boolean, nullable=False),
    Column("recording_key", String),
    Column("changes", Integer, nullable=False, server_default="0"),
    Index("production_by_change", "started_at", "changes", "number"),
    Index("production_by_recording", "recording_key"),
    Index("production_by_call", "call_id", unique=True),
    Index("production_by_key", "key", unique=True),
    Index("production_by_vendor_id", "vendor_id"),
    Index("production_by_time", "started_at"),
    Index("production_by_agent", "agent", "started_at"),
    Index("production_by_caller", "caller_number"),
    Index("production_by_pending", "is_pending"),
)
"""One row per imported call. Copies in re-evaluation runs have no row."""


assessments = Table(
    "assessments",
    metadata,
    Column("number", Integer, ForeignKey("production.number"), primary_key=True, autoincrement=False),
    Column("changes", Integer, nullable=False),
    Column("rules", String, nullable=False),
    Column("words", String, nullable=False),
    Column("draw", Integer, nullable=False),
    Column("has_request", Boolean, nullable=False),
    Column("asks_for_person", Boolean),
    Column("announces_transfer", Boolean),
    Column("intents", Text, nullable=False),
    Column("judged_words", String),
    Column("model", String),
    Column("topics_basis", String),
    Column("topic", String),
    Column("mood_at_start", Integer),
    Column("mood_at_end", Integer),
    Column("documents_basis", String),
    Column("supported", Integer),
    Column("unsupported", Text),
)
"""One row per production call: rule-based results and, from `judged_words` on, the LLM judge's results.

The cache keys are `changes`, `rules` (rules hash), `words` (transcript hash) and each `*_basis` (config
hash). `draw` is the sampling hash, `mood_*` is sentiment, and `unsupported` lists turn indexes."""

quality_days = Table(
    "quality_days",
    metadata,
    Column("start", DateTime(timezone=True), primary_key=True),
    Column("stamp", String, nullable=False),
    Column("counts", Text, nullable=False),
    Column("latencies_ms", LargeBinary, nullable=False),
)
"""Cached daily aggregates. `stamp` is a cache key over the day's calls and the settings."""

reports = Table(
    "reports",
    metadata,
    Column("id", String, primary_key=True),
    Column("made_at", DateTime(timezone=True), nullable=False),
    Column("scheduled_period", String),
    Column("record", Text, nullable=False),
    Column("spreadsheet", LargeBinary, nullable=False),
    Index("reports_by_schedule", "scheduled_period", unique=True),
)

report_requests = Table(
    "report_requests",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("at", DateTime(timezone=True), nullable=False),
)
"""The report requests of the last hour, for rate limiting."""


watch_memory = Table(
    "watch_memory",
    metadata,
    Column("kind", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("record", Text, nullable=False),
)
"""The watcher's persisted state."""

alerts = Table(
    "alerts",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("at", DateTime(timezone=True), nullable=False),
    Column("kind", String, nullable=False),
    Column("topic", String, nullable=False),
    Column("title", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("report_id", String),
)

outbox = Table(
    "outbox",
    metadata,
    Column("alert", Integer, ForeignKey("alerts.number"), primary_key=True),
    Column("channel", String, primary_key=True),
    Column("state", String, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("next_at", DateTime(timezone=True), nullable=False),
    Column("problem", Text),
    Index("outbox_by_state", "state"),
)
"""One row per alert and channel, so that only failed channels are retried."""
