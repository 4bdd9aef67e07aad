"""Rule-based dialog acts (backchannel, filler phrase, request, goodbye) and speaking-time estimates."""

import re
from dataclasses import dataclass

from rig.text.language import WORD, fold_text, get_language

_NONLEXICAL_BACKCHANNELS = r"[mh]+|[uae]+h*[mh]+|h?u+h+|a+h+a+|o+h*|ok|okay"
_BACKCHANNELS = {
    "en": r"yeah|yea|yes|yep|yup|right|all right|alright|sure|i see|got it|gotcha|great|good|cool|nice|wow"
    r"|true|exactly|perfect|fine",
    "es": r"sí|si|ya|vale|claro|ajá|bueno|bien|entiendo|de acuerdo",
    "fr": r"oui|ouais|d'accord|je vois|bien|très bien|voilà",
    "de": r"ja|genau|gut|klar|alles klar|verstehe|ach so|richtig",
    "pt": r"sim|tá|certo|claro|entendi|isso|aham|uhum",
    "it": r"sì|si|certo|va bene|capito|ho capito|esatto|bene",
}


def is_backchannel(transcript: str, language: str) -> bool | None:
    """Return None if `language` has no backchannel vocabulary here."""
    parsed_language = get_language(language)
    if parsed_language.code not in _BACKCHANNELS:
        return None
    words = " ".join(re.findall(rf"{WORD}|\d+", fold_text(transcript, parsed_language).replace("-", " ")))
    return not re.sub(
        rf"\b(?:{_NONLEXICAL_BACKCHANNELS}|{_BACKCHANNELS[parsed_language.code]})(?: |$)", "", words
    )


_FILLER_TAIL_LENGTH = 400


@dataclass(frozen=True)
class _FillerPatterns:
    """Patterns over a clause's lower-case words."""

    wait_request: str  # a complete clause that asks the listener to wait
    filler: str  # has no content, and counts as a filler phrase only when nothing else was said
    courtesy: str  # may accompany a wait request, but is not one
    answer: str = "(?!)"  # shows that the clause contains an answer or a question

    @property
    def padding(self) -> str:
        return f"{self.filler}|{self.courtesy}"

    def is_wait_request(self, clause: str) -> bool:
        padded = f"(?:(?:{self.padding}) ){{0,4}}(?:{self.wait_request})(?: (?:{self.padding})){{0,3}}"
        return re.fullmatch(padded, clause) is not None and not re.search(self.answer, clause)


_SHORT_DURATION = (
    r"(?:(?:just|only) )?(?:(?:a|one|1|another|two|2) )?(?:(?:few|couple|couple of|quick|brief"
    r"|short|little|more) )*"
    r"(?:moments?|seconds?|secs?|minutes?|mins?|bit|tick|ticks|mo|jiffy)(?: more| longer)?"
)
_LOOKUP_VERB = (
    r"(?:check|double check|look|see|find|pull|bring|search|verify|confirm|review|fetch|grab|retrieve|locate"
    r"|access|calculate|process|think|try|run|work on|work out|figure|take a (?:\w+ )?look"
    r"|have a (?:\w+ )?look"
    r"|get (?:that|this|those|your|the|it))"
)
_ACTION_VERB = (
    rf"(?:{_LOOKUP_VERB}|book|place|update|add|cancel|change|put|set"
    r"|submit|enter|schedule|ask|make sure|do that)"
)
_LOOKUP_GERUND = (
    r"(?:checking|double checking|looking(?! forward| good| great| like)|pulling|bringing up"
    r"|searching|verifying"
    r"|fetching|retrieving|locating|accessing|calculating|processing|loading|thinking|working on|finding"
    r"|taking a look|having a look|getting (?:that|this|those|your))"
)
_HEDGE = r"(?:(?:just|quickly|now|first|still|go ahead and|go and|currently) )*"
_TRAILING_WORDS = r"(?: \S+){0,14}"
_PURPOSE = rf"(?: please)?(?: (?:while|whilst|as|so|to|and|for|let me|i'll|i'm){_TRAILING_WORDS})?"
_IMMEDIATELY = r"(?: (?:for you|now|right now|right away|real quick))"

_ENGLISH = _FillerPatterns(
    wait_request="|".join(
        (
            r"(?:(?:give|allow) (?:me|us) |gimme |(?:i|i'll) "
            rf"(?:just )?need |wait )?{_SHORT_DURATION}{_PURPOSE}",
            rf"(?:this|it|that)(?:'ll| will| may| might| should| could) (?:only |just )?(?:take"
            rf"|be) (?=just|a|one)"
            rf"{_SHORT_DURATION}",
            rf"(?:(?:can|could|would|if) you (?:could |can )?(?:please |just )*)?(?:just )?(?:hold|hold on"
            rf"|hold the line|hold tight|hang on|hang tight|sit tight|wait|stand by|standby|stay on the line"
            rf"|(?:bear|bare) with (?:me|us)|give me {_SHORT_DURATION})(?: "
            rf"(?:for )?{_SHORT_DURATION})?{_PURPOSE}",
            rf"(?:let me|lemme|allow me to) {_HEDGE}{_ACTION_VERB}{_TRAILING_WORDS}",
            rf"let's {_HEDGE}(?:see|check|look|find out|take a look|have a look|pull){_TRAILING_WORDS}",
            rf"(?:i'll|i will|i'm going to|i am going to|i'm gonna|i need to|i'll need to|i just need to)"
            rf" {_HEDGE}(?!see you|look forward|bring){_LOOKUP_VERB}{_TRAILING_WORDS}",
            rf"i can {_HEDGE}(?:check|look|pull){_TRAILING_WORDS}{_IMMEDIATELY}",
            rf"(?:(?:i'm|i am|we're|we are) )?{_HEDGE}{_LOOKUP_GERUND}{_TRAILING_WORDS}",
            rf"(?:i'm|i am) {_HEDGE}"
            rf"(?:booking|placing|updating|adding|submitting|confirming){_TRAILING_WORDS}",
            rf"(?:while|whilst) (?:i|we) {_ACTION_VERB}{_TRAILING_WORDS}",
            rf"(?:i'll |i will )?be (?:right (?:back|with you)|with you (?:shortly|in {_SHORT_DURATION}))",
            r"(?:i'm )?on it|(?:almost|nearly) (?:there|done)",
        )
    ),
    filler=r"okay|ok|all right|alright|right|sure thing|sure|well|so|now|and|hm+|m+ ?h?m+|u+h+ huh"
    r"|u+[mh]+|erm?|ah|oh"
    r"|got it|i see|certainly|of course|absolutely",
    courtesy=r"please|thanks|thank you|for your patience|for waiting|for holding|sorry|sir|ma'am"
    r"|for you|yes|yeah"
    r"|great|perfect|no problem",
    answer=r"\b(?:later|tomorrow|tonight|next week|get back to you|(?:call|text|email) you|let (?:me|us) know"
    r"|i (?:can )?see|i found|looks like|it shows|anything else|to go|ago|bye|goodbye)\b"
    r"|^(?!give|allow|wait|hold|hang|just|please)(?:\w+ ){1,3}minutes$"  # how long something will take
    # A finite verb makes the clause a statement, unless it is in an embedded question.
    r"|^(?:(?!\b(?:if|whether|what|when|where|which|who|how|why|sure|while)\b).)*"
    r"\b(?:is|are|was|were|has|costs?|takes|comes to|it's|that's|there's|you're|you have)\b",
)

_FILLER_PATTERNS = {
    "en": _ENGLISH,
    "es": _FillerPatterns(
        rf"(?:(?:solo|sólo|deme|dame|espere|espera) )?un (?:momento|momentito|segundo|minuto|instante)"
        rf"(?: mientras{_TRAILING_WORDS})?|espere|no cuelgue|a ver|"
        r"(?:déjeme|déjame|permítame|permíteme|voy a)"
        rf" (?:ver|comprobar|revisar|verificar|consultar|buscar)\w*{_TRAILING_WORDS}"
        rf"|estoy (?:comprobando|revisando|verificando|consultando|buscando){_TRAILING_WORDS}",
        r"vale|bueno|claro|de acuerdo|ok|okay|hm+|mm+",
        r"por favor|gracias|sí",
    ),
    "fr": _FillerPatterns(
        rf"(?:juste )?(?:un|une) (?:petite? )?(?:instant|moment|seconde|minute)"
        rf"|(?:veuillez patienter|patientez"
        rf"|ne quittez pas|je vérifie|je regarde|je cherche|(?:je vais|laissez moi) (?:vérifier"
        rf"|regarder|voir))"
        rf"{_TRAILING_WORDS}|voyons",
        r"d'accord|alors|bien sûr|très bien|ok|okay|euh|hm+",
        r"s'il vous plaît|s'il te plaît|je vous prie|merci|oui",
    ),
    "de": _FillerPatterns(
        rf"(?:nur )?(?:einen |eine |ein )?(?:kleinen |kurzen )?(?:moment|augenblick|sekunde)(?: mal| geduld)?"
        rf"|(?:warten sie|bleiben sie dran|ich (?:schaue|prüfe|überprüfe|suche)){_TRAILING_WORDS}"
        rf"|(?:ich sehe|lassen sie mich){_TRAILING_WORDS} "
        r"(?:nach|nachsehen|nachschauen|prüfen|schauen)|mal sehen",
        r"okay|ok|also|gut|gerne?|alles klar|natürlich|hm+|ähm?",
        r"bitte|danke|ja",
    ),
    "pt": _FillerPatterns(
        rf"(?:(?:só|aguarde|espere) )?um (?:momento|momentinho|instante|segundo|minuto|minutinho)"
        rf"(?: enquanto{_TRAILING_WORDS})?|aguarde|(?:vou|deixe me|deixa eu) (?:ver|verificar|consultar"
        rf"|conferir){_TRAILING_WORDS}"
        rf"|estou (?:verificando|consultando|a verificar){_TRAILING_WORDS}",
        r"certo|claro|tá bom|então|ok|okay|hm+",
        r"por favor|obrigad[oa]|sim",
    ),
    "it": _FillerPatterns(
        rf"(?:(?:solo|attenda|aspetti) )?un (?:momento|attimo|attimino|secondo|istante)(?: (?:che"
        rf"|mentre){_TRAILING_WORDS})?"
        rf"|attenda|resti in linea|vediamo|(?:controllo|verifico) subito"
        rf"|(?:sto (?:controllando|verificando|cercando)|mi (?:faccia|lasci) (?:controllare"
        rf"|verificare)){_TRAILING_WORDS}",
        r"va bene|certo|allora|ok|okay|hm+|mm+",
        r"per favore|prego|grazie|sì",
    ),
}

_CLAUSE = re.compile(r"((?:[^.!?,;:\u2014\n]|(?<=\d)[.,:](?=\d))+)([.!?,;:\u2014\n]*)")
_WORD = rf"{WORD}|\d+"  # slow to compile, so compiled on first use


def ends_with_filler_phrase(transcript: str, language: str, *, include_fillers: bool = True) -> bool | None:
    """Whether the transcript ends with a wait request or, with `include_fillers`, is only an "okay".

    Returns None if `language` has no patterns here.
    """
    parsed_language = get_language(language)
    patterns = _FILLER_PATTERNS.get(parsed_language.code)
    if patterns is None:
        return None
    text = fold_text(transcript[-_FILLER_TAIL_LENGTH:], parsed_language).replace(" - ", ", ")
    has_filler = False
    for clause_text, punctuation in reversed(_CLAUSE.findall(text)):
        clause = " ".join(re.findall(_WORD, clause_text))
        if _matches_only(patterns.padding, clause):
            has_filler |= bool(clause) and "?" not in punctuation and _matches_only(patterns.filler, clause)
        elif "?" in punctuation and not re.search(r"\b(?:can|could|would) you\b", clause):
            return False
        else:
            return patterns.is_wait_request(clause)
    return include_fillers and has_filler


def _matches_only(pattern: str, clause: str) -> bool:
    return not re.sub(rf"\b(?:{pattern})(?: |$)", "", clause)


MAX_MS_PER_LETTER = 90
"""Slower speech may contain words that its transcript lacks."""
_LETTERS_PER_DIGIT = 5
_DURATION_TOLERANCE_MS = 400


def count_spoken_letters(text: str) -> int:
    """Return the approximate length of `text` in letters, with digits spelled out."""
    return len(text) + (_LETTERS_PER_DIGIT - 1) * sum(map(str.isdigit, text))


def is_transcript_too_short(text: str, speech_ms: float) -> bool:
    return speech_ms > count_spoken_letters(text) * MAX_MS_PER_LETTER + _DURATION_TOLERANCE_MS


_DIALOG_ACT_TAIL_LENGTH = 120
_MIN_REQUEST_WORDS = 3
_QUESTION = re.compile(  # some recognizers write no punctuation
    r"(?i)[?\uff1f]$|\b(?:what|which|how|(?:would|do|can|could) you|(?:can|may|shall) i|is th(?:ere|at))\b"
    r"[^.!?]{0,60}$"
)
_YES = re.compile(r"(?i)\W*(?:yes|yeah|yep|sure)\b")
_CLOSING = re.compile(
    r"(?i)\b(?:good ?bye|bye|take care|good ?night|see you|talk (?:to you )?(?:soon|later)|you too|cheers"
    r"|have an? (?:\w+ ){1,4}(?:day|one|evening|night|weekend)|wrong number"
    r"|that.?(?:s| is| was|ll be| will be| would be) (?:all|it|everything)|nothing (?:else|more)"
    r"|i.?m (?:good|fine|done|all set)|adi[oó]s|hasta luego|eso es todo|au revoir|bonne journée|c.est tout"
    r"|wiederhören|tschüss|das war.?s|arrivederci|ciao|adeus|tchau)\b(?:\W+\w+){0,4}\W*$"
)
# Narrower than _CLOSING: "that's all" ends an order, and still expects a reply.
_GOODBYE = re.compile(
    r"(?i)(?:\b(?:good[ -]?bye|bye|take care(?! of)|good ?night|see (?:you|ya)|cheers|ciao"
    r"|(?:talk|speak) (?:to you )?(?:soon|later)|have an? (?:\w+ ){1,4}(?:day|one|evening|night|weekend)"
    r"|adi[oó]s|hasta (?:luego|pronto|mañana)|chao|au revoir|bonne (?:journée|soirée)|à bientôt"
    r"|wieder(?:hören|sehen)|tschüss|arrivederci|adeus|tchau|até logo|tot ziens|doei|hej då|do widzenia"
    r"|до свидания|अलविदा)(?!\w)|再见|再見|さようなら|失礼します)(?:\W+\w+){0,4}[^\w?\uff1f]*$"
)
_THANKS = re.compile(
    r"(?i)\b(?:no\W+)?(?:thanks|thank you|thank|gracias|merci|danke|grazie|obrigad[oa])"
    r"(?: (?:so|very) much| a lot| again| for (?:\w+ ?){1,4}| beaucoup| schön| mille)?\b"
)
_TRANSFER_NOTICE = re.compile(
    r"(?i)\b(?:transfer\w*|connect(?:ing)? you|put(?:ting)? you through|on hold|hold the line)\b"
)
_PRESENCE_CHECK = re.compile(
    r"(?i)^\W*(?:hello|hallo|hola|allô|alô|pronto)\W*\?|\b(?:are )?you (?:still )?there\b"
    r"|\bany(?:one|body) (?:still )?there\b|\bcan you hear me\b"
)


def expects_response(text: str, agent_text: str | None, language: str) -> bool:
    """For imported calls, which have no script. `agent_text` is the agent's preceding turn."""
    tail, agent_tail = (
        text[-_DIALOG_ACT_TAIL_LENGTH:].rstrip(),
        (agent_text or "")[-_DIALOG_ACT_TAIL_LENGTH:].rstrip(),
    )
    if _TRANSFER_NOTICE.search(agent_tail) or ends_with_filler_phrase(text, language, include_fillers=False):
        return False
    was_asked = bool(_QUESTION.search(agent_tail))
    if tail.endswith(("?", "\uff1f")) or (was_asked and _YES.match(text)):
        return True
    if _CLOSING.search(tail) or (_CLOSING.search(agent_tail) and not was_asked):
        return False
    if _THANKS.search(tail) and _is_remark(_THANKS.sub("", text), language):
        return False
    return was_asked or not _is_remark(text, language) or (agent_text is None and len(text.split()) > 1)


def _is_remark(text: str, language: str) -> bool:
    """Whether `text` is a remark such as "okay then". A number is input that the agent awaits."""
    is_short = len(re.findall(r"\w[\w']*", text)) < _MIN_REQUEST_WORDS and not re.search(r"\d", text)
    return (is_short and text.isascii()) or bool(is_backchannel(text, language))


def is_goodbye(text: str) -> bool:
    """Whether `text` ends with a farewell, after which the agent may hang up without replying."""
    return bool(_GOODBYE.search(text[-_DIALOG_ACT_TAIL_LENGTH:]))


def announces_transfer(text: str) -> bool:
    return bool(_TRANSFER_NOTICE.search(text))


def is_presence_check(text: str) -> bool:
    return bool(_PRESENCE_CHECK.search(text))
