"""Aggregating assessed calls into additive counts, and computing quality metrics from those counts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from rig.quality.assessment import OTHER_TOPIC, AssessmentConfig
from rig.record.quality import Latency, Quality, Rate, Sentiment
from rig.stats import compute_wilson_interval

_ABNORMAL_ENDINGS = {"error", "silence", "time_limit", "voicemail", "not_connected"}


@dataclass
class QualityCounts:
    """Additive counts. The keys of `counts` are stored in `quality_days`."""

    counts: Counter[str] = field(default_factory=Counter)
    latencies_ms: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))

    def get_ranked_counts(self, kind: str) -> list[tuple[str, int]]:
        """Return the counts for `kind` (`topic`, `intent` or `model`), most frequent first."""
        prefix = f"{kind}:"
        items = [
            (key.removeprefix(prefix), count) for key, count in self.counts.items() if key.startswith(prefix)
        ]
        return sorted(items, key=lambda item: (-item[1], item[0]))


def sum_counts(parts: Iterable[QualityCounts]) -> QualityCounts:
    combined, latencies = QualityCounts(), []
    for part in parts:
        combined.counts.update(part.counts)
        latencies.append(part.latencies_ms)
    return QualityCounts(combined.counts, np.concatenate([combined.latencies_ms, *latencies]))


def count_by_agent(rows: Iterable[Sequence[Any]], config: AssessmentConfig) -> dict[str, QualityCounts]:
    """`rows` come from `rig.store.quality.query_assessed_rows`."""
    row_counts: Counter[Sequence[Any]] = Counter()
    latencies: defaultdict[str, list[str]] = defaultdict(list)
    for row in rows:
        row_counts[row[1:]] += 1
        latencies[row[1]].append(row[0])
    by_agent = {
        agent: QualityCounts(Counter(), np.array(orjson.loads(f"[{_join_json_lists(lists)}]"), np.int32))
        for agent, lists in latencies.items()
    }
    for row, call_count in row_counts.items():
        counts = by_agent[row[0]].counts
        for key, count in (
            _count_rule_results(config, *row[1:11]) | _count_judge_results(config, row[0], *row[10:])
        ).items():
            if count:
                counts[key] += count * call_count
    return by_agent


def _join_json_lists(lists: list[str]) -> str:
    return ",".join(json_list[1:-1] for json_list in lists if json_list != "[]")


def _count_rule_results(
    config: AssessmentConfig,
    rating: str | None,
    ending: str,
    has_wrong_answers: bool,
    is_up_to_date: bool | None,
    rules: str | None,
    has_request: bool | None,
    requests_human: bool | None,
    announces_transfer: bool | None,
    intents: str | None,
    is_forgotten: bool,
) -> dict[str, int]:
    is_current = rules == config.rules_hash
    is_handed_off = announces_transfer if ending == "unknown" else ending == "transfer"
    # Without a transcript only handoffs are observable, and counting only those would bias the rate.
    has_transcript = requests_human is not None
    is_contained = has_transcript and not requests_human and not is_handed_off
    is_unsuccessful = ending in _ABNORMAL_ENDINGS or rating == "negative" or has_wrong_answers
    matched = orjson.loads(intents or "[]") if is_current else []
    return {
        "calls": 1,
        "behind": not (is_forgotten or (is_current and is_up_to_date)),
        "heard": has_transcript,
        "no_person_asked": is_contained,
        "ending_known": is_handed_off is not None,
        "handed_off": bool(is_handed_off),
        "resolved": is_contained and bool(has_request) and not is_unsuccessful,
        "rated": rating is not None,
        "negative": rating == "negative",
        "requests": is_current and bool(has_request),
        "requests_lost": not is_current and bool(has_request),
        "matched": bool(matched),
        **{f"intent:{name}": 1 for name in matched},
    }


def _count_judge_results(
    config: AssessmentConfig,
    agent: str,
    is_forgotten: bool,
    is_sampled: bool | None,
    is_judged: bool | None,
    model: str | None,
    topics_hash: str | None,
    topic: str | None,
    start: int | None,
    end: int | None,
    documents_hash: str | None,
    supported: int | None,
    unsupported: str | None,
) -> dict[str, int]:
    if not is_judged:
        return {"waiting": bool(is_sampled) and not is_forgotten}
    documents = config.get_documents(agent)
    has_topic = topics_hash == config.topics_hash
    has_support = documents is not None and documents_hash == documents.content_hash
    is_stale = not has_topic or (documents is not None and not has_support)
    counts = {
        f"model:{model}": 1,
        "waiting": is_stale and bool(is_sampled) and not is_forgotten,
        "judgements_lost": is_stale and is_forgotten,
        "unreadable": (has_topic and topic is None) or (has_support and supported is None),
        f"topic:{topic}": has_topic and topic is not None,
    }
    if start is not None and end is not None:
        counts |= {"moods": 1, "start": start, "end": end, "improved": end > start, "worsened": end < start}
    if has_support and supported is not None:
        counts |= {
            "checked": 1,
            "supported": supported,
            "unsupported": len(orjson.loads(unsupported or "[]")),
        }
    return counts


_NO_TRANSCRIPT = "No call has a transcript in a language that the rules know. See `person_phrases`."
_NO_MODEL = "It needs a model. Name one in rig.toml, under [quality.llm]."
_NO_DOCUMENTS = "It needs the agent's documents. Name them under [quality]."
_NOT_JUDGED = "No call of the sample has been judged."
_EXCLUSION_NOTES = {
    "waiting": "Calls of the sample that have yet to be judged",
    "unreadable": "Calls on which the model's answer could not be used",
    "judgements_lost": "Forgotten calls that were judged by other documents or topics, left out of those",
    "requests_lost": "Forgotten calls that were matched against other intents, left out of those",
}


def build_rate(count: int, total_count: int) -> Rate:
    low, high = compute_wilson_interval(count, total_count)
    return Rate(count=count, of=total_count, share=count / total_count, low=low, high=high)


def compute_quality_metrics(totals: QualityCounts, config: AssessmentConfig, **scope: Any) -> Quality:
    """`scope` has the fields of `Quality` that identify the time range and the agent."""
    counts, intents = totals.counts, config.settings.intents
    answers, requests = counts["supported"] + counts["unsupported"], counts["requests"] if intents else 0
    ratios = {
        "no_person_asked": (counts["no_person_asked"], counts["heard"]),
        "handed_off": (counts["handed_off"], counts["ending_known"]),
        "resolved": (counts["resolved"], counts["heard"]),
        "supported": (counts["supported"], answers),
        "hallucinated": (counts["unsupported"], answers),
        "negative_ratings": (counts["negative"], counts["rated"]),
        "intent_matched": (counts["matched"], requests),
    }
    matches = dict(totals.get_ranked_counts("intent"))
    matched = {name: build_rate(matches.get(name, 0), requests) for name in (*matches, *intents) if requests}
    judged = totals.get_ranked_counts("topic")
    topic_total = sum(count for _, count in judged)
    topics = {name: build_rate(count, topic_total) for name, count in judged}
    if not config.settings.has_model:
        topics = topics or {name: matched[name] for name in matches}
    quality = Quality(
        **scope,
        **{
            name: build_rate(count, total_count)
            for name, (count, total_count) in ratios.items()
            if total_count
        },
        calls=counts["calls"],
        sentiment=_compute_sentiment(totals),
        top_topic=min(topics, key=lambda name: name == OTHER_TOPIC, default=None),
        topics=topics,
        intents=matched,
        latency=_compute_latency(totals),
    )
    reasons = _explain_missing_metrics(totals, config, quality.agent)
    quality.not_measured = {
        name: reason for name, reason in reasons.items() if getattr(quality, name) is None
    }
    quality.notes = list(_build_notes(totals, config, quality))
    return quality


def _compute_sentiment(totals: QualityCounts) -> Sentiment | None:
    counts = totals.counts
    if not (calls := counts["moods"]):
        return None
    changes = {name: build_rate(counts[name], calls) for name in ("improved", "worsened")}
    return Sentiment(calls=calls, start=counts["start"] / calls, end=counts["end"] / calls, **changes)


def _compute_latency(totals: QualityCounts) -> Latency | None:
    if not (reply_count := len(totals.latencies_ms)):
        return None
    median, p95 = np.percentile(totals.latencies_ms, (50, 95))
    return Latency(replies=reply_count, p50_ms=round(median, 1), p95_ms=round(p95, 1))


def _explain_missing_metrics(
    totals: QualityCounts, config: AssessmentConfig, agent: str | None
) -> dict[str, str]:
    settings = config.settings
    by_model = _NOT_JUDGED if settings.has_model else _NO_MODEL
    has_documents = config.get_documents(agent) if agent else any(config.documents_hashes.values())
    by_documents = "No judged answer states a fact." if totals.counts["checked"] else by_model
    if not has_documents:
        by_documents = _NO_DOCUMENTS if settings.has_model else f"{_NO_MODEL} {_NO_DOCUMENTS}"
    by_documents = config.get_document_error(agent) or by_documents
    no_intents = "It needs intents. Name them in rig.toml, under [quality.intents]."
    reasons = {
        "no_person_asked": _NO_TRANSCRIPT,
        "handed_off": "No call says how it ended.",
        "resolved": _NO_TRANSCRIPT,
        "supported": by_documents,
        "hallucinated": by_documents,
        "negative_ratings": "No call was rated.",
        "sentiment": by_model,
        "top_topic": "No request matched an intent."
        if settings.intents and not settings.has_model
        else by_model,
        "intent_matched": "No caller's words are known." if settings.intents else no_intents,
        "latency": "No reply was timed.",
    }
    return reasons if totals.counts["calls"] else dict.fromkeys(reasons, "There were no calls.")


def _build_notes(totals: QualityCounts, config: AssessmentConfig, quality: Quality) -> Iterator[str]:
    counts, settings = totals.counts, config.settings
    if quality.is_limited:
        yield (
            f"Hit the read limit of {settings.read_limit:,} calls: "
            "the counts are lower bounds, over the newest calls."
        )
    if untranscribed_count := counts["calls"] - counts["heard"]:
        yield (
            "Calls whose words the rules cannot read, left out of the shares that need them: "
            f"{untranscribed_count:,}."
        )
    applies = {"waiting": settings.has_model, "requests_lost": bool(settings.intents)}
    for key, text in _EXCLUSION_NOTES.items():
        if counts[key] and applies.get(key, True):
            yield f"{text}: {counts[key]:,}."
    if quality.supported and (error_message := config.get_document_error(quality.agent)):
        yield f"Some documents could not be read: {error_message}"
    if models := totals.get_ranked_counts("model"):
        yield f"Calls judged by a model: {', '.join(f'{count:,} by {name}' for name, count in models)}."
    elif quality.topics:
        yield "With no model, the topics are the intents that were matched."
