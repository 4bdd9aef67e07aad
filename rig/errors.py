"""The two exceptions that stop a command, and name suggestions for their messages.

A fault of the agent under test is a finding, not an exception.
"""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class BadInput(Exception):
    """A user's file or option is invalid. The message gives the location, the cause and the fix."""

    exit_code = 2


class RigError(Exception):
    """The rig or its environment failed: a missing model, a full disk, an agent that did not start."""

    exit_code = 3


def find_closest_match(name: str, candidates: Iterable[str], min_similarity: float = 0) -> str | None:
    """Return None if no candidate reaches `min_similarity`, a difflib ratio from 0 to 1."""
    return next(iter(get_close_matches(name, list(candidates), n=1, cutoff=min_similarity)), None)


def suggest_name(name: str, names: Sequence[str]) -> str:
    """Return a sentence that suggests the closest of `names`, or lists the first 40 if none is close."""
    match = find_closest_match(name.lower(), names, min_similarity=0.6)
    return f"Use one of: {', '.join(names[:40])}." if match is None else f"Did you mean {match!r}?"
