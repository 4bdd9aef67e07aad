"""Finds text that was not meant for the caller: a model's reasoning, markup, code and raw errors.

Reasoning is recognized by grammatical person. A reply addresses the caller as "you", whereas reasoning refers
to the caller in the third person and plans the reply. Code is recognized by its syntax, in written form or
as a voice reads it aloud.
"""

import re
from functools import lru_cache

from rig.text.tokenizer import split_sentences

_SECOND_PERSON = re.compile(r"(?i)\b(?:you|your|yours|yourself)\b")
_QUOTATION = re.compile(r'"[^"]{0,200}"')
_CONDITIONAL = re.compile(r"(?i)\b(?:if|when|whenever|once|unless|until|after|before|whether)\b")
_ADVERB = r"(?:(?:\w+ly|just|also|now|still|first|then|already|not|never|always) ){0,2}"
_MENTAL_OR_SPEECH_VERB = (
    r"(?:ask|want|wish|need|request|say|said|mention|seem|sound|mean|inquir|enquir|wonder|try|tri|look|call"
    r"|provid|giv|gave|told|tell|confirm|indicat|specif|state|express|greet|repl|respond|answer|like|interest"
    r"|confus|frustrat|upset|angry)\w*"
)
_AUXILIARY = r"(?:(?:is|are|was|has|have|had|did|does|would|might|may)(?:n't)? )?"
_PREDICATE = rf"(?:'s|'re|'ve)? {_ADVERB}{_AUXILIARY}{_ADVERB}{_MENTAL_OR_SPEECH_VERB}"
_PLAN = (
    r"\b(?:i|we)(?:'ll|'d| will| should(?:n't)?| must| need to| have to| ought to| am supposed to| can)"
    rf"(?: better)? {_ADVERB}|\blet(?: me|'s) {_ADVERB}"
)
# A weight of 2 suffices alone. Each weaker cue also occurs in ordinary replies.
_REASONING_CUES = [
    (re.compile(pattern, re.IGNORECASE), weight)
    for pattern, weight in (
        # The caller in the third person.
        (rf"(?:^|, |\b(?:so|okay|since|because|like|think) )(?:the |this )?(?:user|caller){_PREDICATE}", 2),
        (rf"\b(?:the|this) (?:customer|client|patient|guest|person|human){_PREDICATE}", 1),
        (rf"\b(?:they|he|she){_PREDICATE}", 1),
        (r"\b(?:the|this) (?:user|caller)\b(?! (?:id|name|guide|manual|account|portal|agreement))", 1),
        # A plan for the reply itself.
        (
            rf"(?:{_PLAN})(?:respond|reply|answer|say|tell|ask|mention|explain|acknowledge|greet|apologi[sz]e"
            r"|clarify|offer|inform|reveal|avoid|keep|be (?:\w+ and )?(?:polite|brief|concise|friendly))\b",
            1,
        ),
        (r"\bi (?:should|must|ought to|am supposed to)\b", 1),
        (r"\b(?:my|the|a) (?:final |\w+ )?(?:response|reply)\b (?:should|must|needs)", 1),
        (rf"(?:{_PLAN})(?:call|use|invoke) (?:the |a )?(?:\w+ ){{0,3}}(?:tool|function)\b", 2),
        # The model's own instructions.
        (r"\b(?:system|developer) (?:prompt|instructions?)\b", 2),
        (r"\b(?:(?:my|the) (?:instructions?|guidelines|prompt|rules) (?:say|state|tell)|instructed to)", 1),
    )
]
_REFUSAL = re.compile(r"(?i)\b(?:can't|cannot|won't|unable|not able|don't have|not allowed|sorry)\b")
_MIN_REASONING_WEIGHT = 2
_MIN_WEAK_CUE_COUNT = 3


@lru_cache(maxsize=4096)
def find_reasoning(text: str) -> str | None:
    """Return the first sentence of English `text` that is reasoning, if there is enough evidence in all."""
    weights_by_sentence: dict[str, dict[int, int]] = {}
    for sentence in split_sentences(text.replace("\u2019", "'")):
        unquoted = _QUOTATION.sub("", sentence)
        if _SECOND_PERSON.search(unquoted) or sentence.endswith("?") or _REFUSAL.search(unquoted):
            continue
        if weights := {
            index: weight
            for index, (cue, weight) in enumerate(_REASONING_CUES)
            # "If the caller asks" is generic, and does not refer to this caller.
            if (match := cue.search(unquoted)) and not _CONDITIONAL.search(unquoted, 0, match.start() + 1)
        }:
            weights_by_sentence[sentence] = weights
    cues = {index: weight for weights in weights_by_sentence.values() for index, weight in weights.items()}
    if max(cues.values(), default=0) >= _MIN_REASONING_WEIGHT or len(cues) >= _MIN_WEAK_CUE_COUNT:
        return next(iter(weights_by_sentence))
    return None


_WRITTEN_CODE = re.compile(
    r"""</?(?:tool_call|function\w*|think\w*|reasoning)\b|<\|\w+\|>|\[/?INST\]|\{\s*["']\w+["']\s*:"""
    r"|\bfunctions\.\w+|\b[a-z]\w+\(\s*\w+\s*=|\{\{?\s*[A-Za-z_][\w.]*\s*\}\}?|\$\{\w+\}|%\(\w+\)s"
    r"|\[(?i:(?:insert|your|customer|company|agent|user|business)\b[\w ']{0,30}|(?:\w+[ _])?name)\](?!\()"
)
_RAW_ERROR = re.compile(
    r"\b[A-Z][a-z]+(?:[A-Z][a-z]+)*(?:Error|Exception)\b"
    r"|(?i:\btrace ?back\W+most recent|\bstack trace\b|\bobject,? object\b|\bnone ?type\b|\bnull pointer\b"
    r"|\b(?:unhandled|uncaught) (?:exception|error)|\bhas no attribute\b|\bcannot read propert"
    r"|\binternal server error\b|\bbad gateway\b|\b(?:http|status code)\W+(?:error\W+)?[45]\d\d\b"
    r"|\b[45]\d\d\W+(?:bad request|unauthori[sz]ed|forbidden|not found|too many requests)"
    r"|\b503\W+service unavailable|\brate limit (?:exceeded|reached)|\b(?:invalid"
    r"|incorrect) api key|\bcontext length exceeded"
    r"|\b(?:hello|hi|dear|thanks|thank you|is|at|on|for),? (?:undefined|null)(?=[.,!?]|$))"
    r"|\$ ?NaN\b|\bNaN (?:dollars|minutes|percent)"
)
_SPOKEN_MARKUP = re.compile(
    # After a determiner or as a subject, "asterisk" is a noun of the sentence.
    r"(?i)\b(?:(?<!\bthe )(?<!\ban )(?<!about )(?<!-)[ao]st[ae]?r[aeiou](?:s[kc]|x|c?k)\w*+"
    r"(?! (?:key|button|sign|is|server)\b)"
    r"|(?:curly|square|angle) (?:brace|bracket)s?|(?:open|close) (?:brace|bracket|paren\w*)"
    r"|back ?ticks?|back ?slash n|(?:hash ?(?:tag)?\W+){2,}|(?:tool"
    r"|function)[ _]call(?! ?back)|functions? dot"
    # A tag with an attribute, an opening and a closing tag, and an emoji's name.
    r"|(?:break time|prosody \w+|say as interpret as|emphasis level)\W+equals"
    r"|less than\W+slash \w+|slash (?:speak|think|prosody)\W+greater than"
    r"|(?:smiling|grinning|winking) face(?= with|\W*$)|\w+ emoji"
    r"|insert (?:\w+ ){1,3}here(?=[.,!?]))\b"
)
# A stage direction is a clause with no subject: a verb of delivery in the third person, or a manner.
_STAGE_DIRECTION = re.compile(
    r"(?i)(?:^|(?<=[.!?] ))[(\[*]?(?:(?:laugh|chuckle|giggle|sigh|smile|grin|nod|pause|cough|whisper|gasp)s"
    r"(?: \w+ly)?|clears (?:\w+ )?throat|(?:short|long|brief) pause|in an? (?:\w+,? ){1,2}(?:tone|voice))"
    r"[)\]*]?(?=[.,:!]|$)"
)
_CODE_NAME = re.compile(r"(?i)\b[a-z]+(?:_|\W+underscore\W+)[a-z]+\b")
_ADDRESS = re.compile(r"(?i)@|\b(?:e-?mail|user ?name|password|address|dot com|log ?in|handle)\b")
_EXPLANATION = re.compile(r"(?i)\b(?:means?|you(?:'re| are)? (?:see|get|receiv)\w*|indicates?)\b")


@lru_cache(maxsize=4096)
def find_markup(text: str, is_spoken: bool) -> str | None:
    """Return the first leaked markup, code, placeholder, stage direction or raw error in `text`."""
    match = _WRITTEN_CODE.search(text)
    if not match and not _EXPLANATION.search(text):  # a support agent may explain an error message
        match = _RAW_ERROR.search(text)
    if is_spoken and not match:
        name = None if _ADDRESS.search(text) else _CODE_NAME.search(text)
        match = _SPOKEN_MARKUP.search(text) or _STAGE_DIRECTION.search(text) or name
    return match[0] if match else None
