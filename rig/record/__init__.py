"""The versioned records of calls and runs. Every stage after the call reads only these models.

Field names are stored as JSON keys. A renamed field would silently read back as its default.
"""

from rig.record.call import Call, Ending, Expectation, Finding, ToolCall
from rig.record.judgement import Score, Verdict, get_worst_verdict
from rig.record.run import Run
from rig.record.turn import Turn

__all__ = [
    "Call",
    "Ending",
    "Expectation",
    "Finding",
    "Run",
    "Score",
    "ToolCall",
    "Turn",
    "Verdict",
    "get_worst_verdict",
]
