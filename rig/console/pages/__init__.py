"""The console's pages. Each module defines a `page`, with its routes and its navigation link."""

PAGES = (
    "history",
    "suites",
    "suite_editor",
    "runs",
    "call",
    "compare",
    "production",
    "dashboard",
    "reports",
    "settings",
    "prompts",
    "api_docs",
)
"""Module names, in navigation order."""
