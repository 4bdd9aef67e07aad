"""Rule-based dialog acts of an agent's sentences. Farewells cover several languages; the rest is English."""

import re

from rig.text.tokenizer import split_sentences

_TAIL_LENGTH = 200
_FAREWELL = re.compile(
    r"(?i)\b(?:good ?bye|bye|take care|have an? (?:\w+ ){1,4}(?:day|one|evening|night|weekend)"
    r"|adiós|hasta luego|au revoir|auf wiederhören|tschüss|arrivederci|adeus|tchau)"
    r"(?: (?:for )?now| then)?(?:, \w+)?[\s.!]*$"
)
_HANG_UP_VERB = (
    r"(?:hang(?:ing)? up|(?:end|clos|terminat|disconnect)(?:e|ing)? (?:the|this|our) (?:call|conversation)"
    r"|disconnect(?:ing)?(?= now| right| immediately|\W*$))"
)
_HANG_UP_ANNOUNCEMENT = re.compile(
    r"(?i)(?:\b(?:i.ll|i will|i.m|i am|let me)(?: (?:now|just|going to|gonna|be|go ahead and))* "
    rf"|(?:^|, )(?=\w+ing\b)){_HANG_UP_VERB}"
)
_CONDITION = re.compile(
    r"(?i)\?|\b(?:if|unless|when|whenever|once|after|before|until|otherwise|or|will not)\b"
)
_ASSENT = re.compile(
    r"(?i)\b(?:tak(?:e|ing) (?:that|it|this) as an? (?:yes|no|confirmation)"
    r"|(?:(?:noted|recorded|understand|see|hear) that|since|glad(?: that)?|sounds like) you(?:.ve| have)? "
    r"(?:agreed?|accept(?:ed)?|confirm(?:ed)?)\b(?! to)"
    r"|thank(?:s| you) for (?:confirming|agreeing|your (?:confirmation|answer)))"
)
_ACKNOWLEDGEMENT = re.compile(
    r"(?i)^\W*(?:great|perfect|excellent|wonderful|awesome|got it|understood|noted|sounds good)[,.!]"
)
_NON_UNDERSTANDING = re.compile(
    r"(?i)\bi(?: still)? (?:did ?n.?t|could ?n.?t|can ?n?.?t|don.t|do not)(?: quite| really)? "
    r"(?:(?:catch|get|hear) (?:that|you|what)|understand)\b"
    r"|\b(?:trouble|difficulty) (?:hearing|understanding)\b|\bi missed that\b"
    r"|\b(?:could|can|would) you (?:please )?(?:repeat that|rephrase|say that again)\b"
)


def announces_hang_up(text: str) -> bool:
    """Whether the last two sentences announce, without a condition, that the speaker is ending the call."""
    tail = split_sentences(text[-_TAIL_LENGTH:])[-2:]
    return not _CONDITION.search(" ".join(tail)) and any(map(_HANG_UP_ANNOUNCEMENT.search, tail))


def ends_with_farewell(text: str) -> bool:
    """Whether `text` ends with a farewell or announces a hang-up."""
    return bool(_FAREWELL.search(text[-_TAIL_LENGTH:])) or announces_hang_up(text)


def attributes_assent(sentence: str) -> bool:
    """Whether `sentence` states that the listener has just agreed or confirmed."""
    return bool(_ASSENT.search(sentence))


def starts_with_acknowledgement(sentence: str) -> bool:
    """Excludes "okay", "right" and "so", which also connect the sentences of one answer."""
    return bool(_ACKNOWLEDGEMENT.match(sentence))


def signals_non_understanding(text: str) -> bool:
    return bool(_NON_UNDERSTANDING.search(text))
