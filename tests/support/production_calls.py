"""Builds and stores production calls, and provides a deterministic LLM judge for them."""

import json
import re
from datetime import UTC, datetime
from itertools import count

from rig.record import Call, Ending, Turn
from rig.record.call import Origin, Review
from tests.support.runs import create_run

NOON = datetime(2026, 11, 10, 12, tzinfo=UTC)
_numbers = count()


def build_production_call(
    *texts, at=NOON, agent="bot", ended="hang_up", rating=None, latency_ms=None, key=None, **fields
):
    """`texts` alternate between the speakers, starting with the caller."""
    key = key or f"real-{next(_numbers)}"
    turns = [
        Turn(speaker="agent", text=text, latency_ms=latency_ms)
        if index % 2
        else Turn(speaker="caller", text=text)
        for index, text in enumerate(texts or ("One burger, please.", "It is 5 dollars."))
    ]
    return Call(
        id=key,
        scenario=key,
        scenario_hash=key,
        source="imported",
        medium="text",
        verdict="pass",
        origin=Origin(format="json", key=key, agent=agent),
        review=Review(rating=rating),
        started_at=at,
        ended=Ending(by="agent", reason=ended),
        turns=turns,
        **fields,
    )


def store_calls(store, *calls):
    store.add_run(imported := create_run([], reason="import", transport="production"), "")
    store.add_calls(imported.id, enumerate(calls))
    return calls


def judge_literally(request):
    """A `fake_judge` handler. An answer is supported if all of its numbers occur in the documents."""
    if "topic" in request.entry_schemas:
        topics = request.entry_schemas["topic"]["properties"]["answer"]["enum"]
        caller_text = " ".join(re.findall(r"(?m)caller: (.*)", request.text))
        answers = {
            "topic": next((topic for topic in topics if topic in caller_text), "other"),
            "start": "negative" if "awful" in caller_text else "neutral",
            "end": "positive" if "Thanks" in caller_text else "neutral",
        }
    else:
        known = set(re.findall(r"\d+", " ".join(re.findall(r"(?m)^> .*", request.text))))
        claims = {
            key: set(re.findall(r"\d+", json.loads(text)))
            for key, text in re.findall(r"(?m)^(answer_\d+): (.*)", request.text)
        }
        answers = {
            key: "no_claim" if not numbers else "supported" if numbers <= known else "unsupported"
            for key, numbers in claims.items()
        }
    return {key: {"reason": "It is so.", "answer": answer} for key, answer in answers.items()}
