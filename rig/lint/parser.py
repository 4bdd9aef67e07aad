"""Splits a Markdown, XML-tagged or plain prompt into paragraphs and sentences, with basic English grammar.

Masking of code, comments and examples preserves character offsets. The grammar functions expect lower-case
text unless stated otherwise.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from rig.text.language import parse_word_set

FUNCTION_WORDS = parse_word_set("""
    a about all also an and any anyone anything are as at be been before being but by can can't cannot
    could do does doesn't don't each every for from had has have he her here his how i if in into is
    isn't it it's its just may me might more must my never no not of on once one only or our out shall
    she should so some someone such than that the their them then there these they they'd they're this
    those to too unless until up us was we were what when whenever where whether which while who will
    with without would you you're your""")
_DOMAIN_STOP_WORDS = parse_word_set(
    "always avoid caller callers caller's customer customers user users make sure please"
)
VERBS = parse_word_set("""
    accept acknowledge act adapt add address adjust admit advise aim allow announce answer apologise
    apologize apply ask assign assist assume attempt avoid be begin book bring call cancel capture
    charge chat check choose clarify close collect compare complete confirm consider continue convert
    cover create deal decline deliver describe determine direct discuss do don't double-check email
    emphasize encourage end engage ensure escalate explain express feel find finish flag focus follow
    format gather get give go greet guide handle hang help hold identify ignore include inform introduce
    invite issue keep learn leave let limit list listen log look lower maintain make match mention
    mirror monitor move name note notify obtain offer open pass pause pitch place present prioritize
    proceed promise promote prompt pronounce propose provide push put quote raise read reassure recap
    recommend record redirect refer refrain refuse remain remember remind repeat reply report request
    respond restate retrieve retry return review route run save say schedule search send set share show
    sign skip slow smile sort sound speak speed spell start state stay steer stick stop submit suggest
    summarise summarize switch take talk tell thank think track transfer treat try turn update upsell
    use verify wait waive walk warn watch weigh work wrap write""")
_FOREIGN_STOP_WORDS = parse_word_set("""
    el la los las que y en por para con una del su usted eres le les des et est vous pour une pas du au
    der das und ist nicht sie mit ein eine zu den bist il di che non per sei um uma não você os het een
    niet je van och att är nie się jest ve bir yang dan anda""")

_WORD = re.compile(r"[^\W_]+(?:['-][^\W_]+)*")
_MODAL = re.compile(
    r"^no |\b(?:must|should|shall|always|never|do not|don't|cannot|can't|may not"
    r"|(?:has|have|needs?|are not) to"
    r"|you (?:may|can|will|might)|requires?|required|allowed|permitted)\b"
)
_CLAUSE_START = re.compile(r"(?:^|[,:;—] ?)(?:(?:\w+ly|then|also|only|please|just|first),? )?([a-z'-]+)")
_NEGATION = re.compile(
    r"\b(?:never|not|no|cannot|nothing|nobody|none|avoid|refrain|refuse|decline|skip|omit|forbidden"
    r"|prohibited|banned|without|secret|confidential|off.limits|(?:stay away|steer clear) (?:from|of)"
    r"|(?:leave|left) out|turn(?:ed)? down|exclud\w+)\b|n't\b|\bnon-"
)
_FALSE_NEGATION = re.compile(
    r"\b(?:no (?:more|longer|less|fewer) than|no matter|not only|(?:don't|do not|never) (?:forget|hesitate"
    r"|skip))\b|(?:,|;| —| -| but| and) (?:do |but )?(?:not|never|don't)\b.*"
)
_CONDITION = re.compile(
    r"(?:\b(?:if|when|whenever|unless|until|once(?= \w)|except|in case)\b|^(?:for|on|after|before"
    r"|during)\b)[^,;:]*"
)
NUMBER = re.compile(
    r"\b(?:\d+(?:[.,:]\d+)?|one|two|three|four|five|six|seven|eight|nine|ten|twelve|fifteen|twenty|thirty|once|twice)\b"
)
_SEQUENCE = re.compile(r"(?<=.)\b(before|after|first|then)\b")
_SUFFIX = re.compile(r"(?:'s|ations?|ing|ed|ly|ies|es|(?<!s)s|e|y)$")
_WEEK = ("mon", "tues", "wednes", "thurs", "fri", "satur", "sun")
_DAY = rf"({'|'.join(_WEEK)})days?"
_DAYS = re.compile(rf"\b{_DAY}(?: ?(?:to|through|until|[-\u2013]) ?{_DAY})?\b")


def split_words(text: str) -> list[str]:
    return _WORD.findall(text)


def extract_stems(text: str) -> frozenset[str]:
    return frozenset(map(_stem_word, extract_content_words(text)))


def extract_content_words(text: str) -> list[str]:
    """Exclude function words and words common to all call prompts. Accepts any case."""
    return [
        word
        for word in split_words(text.lower())
        if word not in FUNCTION_WORDS and word not in _DOMAIN_STOP_WORDS
    ]


@lru_cache(maxsize=8192)
def _stem_word(word: str) -> str:
    stem = _SUFFIX.sub("", word)
    return stem if len(stem) > 2 else word


def is_directive(sentence: str) -> bool:
    """Look for a verb in the first two clauses only: later, "monitor" is more often a noun in a list."""
    starts = _CLAUSE_START.findall(sentence)[: None if _CONDITION.match(sentence) else 2]
    if sentence.startswith(("in ", "at ", "for ", "on ", "with ")):  # the comma is often omitted
        starts += split_words(sentence)[2:6]
    return bool(_MODAL.search(sentence)) or not VERBS.isdisjoint(starts)


def is_negated(clause: str) -> bool:
    return bool(_NEGATION.search(_FALSE_NEGATION.sub("", clause)))


def extract_conditions(sentence: str) -> str:
    return " ".join(_CONDITION.findall(sentence))


def extract_main_clause(sentence: str) -> str:
    return _CONDITION.sub("", sentence).lstrip(", ")


def have_different_numbers(first: str, second: str) -> bool:
    first_numbers, second_numbers = set(NUMBER.findall(first)), set(NUMBER.findall(second))
    return bool(first_numbers and second_numbers) and not first_numbers & second_numbers


def have_opposite_order(first: str, second: str) -> bool:
    """Whether the two sentences give the same steps in opposite order."""
    first_steps, second_steps = _split_steps(first), _split_steps(second)
    crossed = len(first_steps[0] & second_steps[1]), len(first_steps[1] & second_steps[0])
    return all(crossed) and sum(crossed) > len(first_steps[0] & second_steps[0]) + len(
        first_steps[1] & second_steps[1]
    )


def _split_steps(sentence: str) -> tuple[frozenset[str], frozenset[str]]:
    left, connective, right = (*_SEQUENCE.split(sentence, maxsplit=1), "", "")[:3]
    return (
        (extract_stems(right), extract_stems(left))
        if connective == "after"
        else (extract_stems(left), extract_stems(right))
    )


def is_english(text: str) -> bool:
    """Accepts any case. Very short text in Latin script counts as English unless it has foreign words."""
    words = re.findall(r"[^\W\d_]+", text.lower())
    english_count = sum(word in FUNCTION_WORDS or word in VERBS for word in words if len(word) > 1)
    is_latin = sum(map(str.isascii, words)) * 2 >= len(words)
    return is_latin and english_count >= max(
        sum(word in _FOREIGN_STOP_WORDS for word in words), len(words) // 16
    )


def extract_weekdays(text: str) -> set[int]:
    """Return weekday numbers, with 0 for Monday. A range such as "monday to friday" is expanded."""
    days = {*(range(5) if "weekday" in text else ()), *((5, 6) if "weekend" in text else ())}
    for match in _DAYS.finditer(text):
        first, last = _WEEK.index(match[1]), _WEEK.index(match[2] or match[1])
        days.update((first + offset) % 7 for offset in range((last - first) % 7 + 1))
    return days


_HEADING = re.compile(r"(#{1,6}) +(.*)|\[([^\[\]]{1,60})\]:?|\*\*([^*.!]{1,60})\*\*|([A-Z][A-Z &/-]{3,40}):?")
_TAG = re.compile(r"<(/?)([A-Za-z][\w-]*)[^<>\n]{0,200}>")
_BULLET = re.compile(r" *(?:(?:[-*+•>]|\d{1,3}[.)]|\([a-z\d]\)) +)*")
_SPEAKER = re.compile(
    r"[*_\[]*(?:caller|customer|user|human|guest|patient|client|assistant|agent|ai|bot|you|q|a"
    r"|tool (?:call|result|error)|(?:good |bad )?example(?: \d+)?|good|bad)[*_\]]*:",
    re.I,
)
_EXAMPLES = re.compile(r"\b(?:example|sample)s?\b", re.I)
_SPOKEN = re.compile(r"[*_]*\w+(?: \w+)?[*_]*:|[\"“]")
_MIN_WRAP_WIDTH = 60
_PSEUDO_HEADING_DEPTH = 7


@dataclass
class Paragraph:
    start: int
    end: int
    headings: tuple[str, ...]
    """The enclosing headings, outermost first."""
    lead_in: str
    """The line ending in a colon that introduces this paragraph's list."""
    is_item: bool
    is_step: bool
    """Whether this is an item of a numbered list."""
    is_example: bool


def mask_tags(text: str) -> str:
    return _TAG.sub(lambda match: " " * len(match[0]), text)


def parse_paragraphs(text: str) -> Iterator[Paragraph]:
    """Skip example dialogue. Each list item, and each line that is not hard-wrapped, is a paragraph."""
    outline: list[tuple[int, str]] = []
    paragraphs: list[Paragraph] = []
    lead_in = previous_line = ""
    for line in re.finditer(r"^.*$", text, re.M):
        for tag in _TAG.finditer(line[0]):
            if not tag[1] and not line[0][: tag.start()].strip():
                outline, previous_line, lead_in = [(0, tag[2])], "", ""
        visible_line = mask_tags(line[0]).rstrip()
        if heading := _HEADING.fullmatch(visible_line.strip()):
            depth = len(heading[1] or "") or _PSEUDO_HEADING_DEPTH
            outline = [
                *(entry for entry in outline if entry[0] < depth),
                (depth, heading[heading.lastindex or 0]),
            ]
            previous_line = lead_in = ""
        elif not re.search(r"\w", visible_line):
            previous_line = ""
        else:
            bullet = _BULLET.match(visible_line)
            assert bullet
            words, is_item, end = (
                visible_line[bullet.end() :],
                bool(bullet[0].strip()),
                line.start() + len(visible_line),
            )
            if not is_item and _is_continuation(previous_line, words):
                paragraphs[-1].end = end
            else:
                headings = tuple(title for _, title in outline)
                is_near_examples = _EXAMPLES.search(" ".join((*headings[-2:], lead_in)))
                is_example = bool(_SPEAKER.match(words) or (is_near_examples and _SPOKEN.match(words)))
                lead_in = lead_in if is_item or is_example else ""
                is_step = bullet[0].strip()[:1].isdigit()
                paragraphs.append(
                    Paragraph(end - len(words), end, headings, lead_in, is_item, is_step, is_example)
                )
            if words.rstrip("*").endswith(":") and not (is_item and lead_in):
                lead_in = text[paragraphs[-1].start : end][-200:]
            previous_line = visible_line
        if any(tag[1] and outline and tag[2] == outline[0][1] for tag in _TAG.finditer(line[0])):
            outline, previous_line, lead_in = [], "", ""
    return (paragraph for paragraph in paragraphs if not paragraph.is_example)


def _is_continuation(previous_line: str, words: str) -> bool:
    if not previous_line or previous_line.endswith(":") or _SPEAKER.match(words) or words[0] == "|":
        return False
    return words[0].islower() or (len(previous_line) >= _MIN_WRAP_WIDTH and previous_line[-1] not in '.!?"”')


MASK_CHARACTER = "◦"
"""Replaces each character of a variable, inline code or a quotation. It is not a word character."""

_FRONT_MATTER = re.compile(r"\A ?--- *\n(?:[\w-]+:.*\n(?:[ -].*\n)*+)++--- *$", re.M)
_FENCED = re.compile(r"^ *(```|~~~)[^`\n]*\n(?>(?s:.*?)(?:^ *\1|\Z))", re.M)
_FENCE = re.compile(r"^ *(?:```|~~~).*", re.M)
_COMMENTS_AND_EXAMPLES = re.compile(
    r"<!--.*?(?:-->|\Z)|\{#.{0,2000}?#\}|\{%.{0,300}?%\}"
    r"|^ *<((?:\w+[_-])?(?:example|sample|transcript|dialog)[\w-]*)[^<>\n]*>.*?(?:</\1>|\Z)",
    re.S | re.I | re.M,
)
VARIABLE = re.compile(r"\{\{[^{}]{0,300}\}\}|\$?\{[^{}\n]{0,200}\}|\[\[[^\[\]\n]{0,80}\]\]|%\(\w+\)s")
_QUOTED = re.compile(
    r"`[^`\n]{1,300}`|\"[^\"]{1,400}\"|“[^“”]{1,400}”|(?<![\w'])'(?:[^'\n]|(?<=\w)'(?=\w)){1,200}'(?!\w)"
)


def mask_non_instructions(text: str) -> str:
    """Replace code blocks, comments, front matter and tagged examples with spaces."""
    text = re.sub(r"[\r\t\ufeff\u200b\xa0]", " ", re.sub(r"\r(?!\n)", "\n", text)).replace("\u2019", "'")
    is_one_block = _FENCED.fullmatch(text.strip())  # prompts are often pasted inside one fence
    for pattern in (_FRONT_MATTER, _FENCE if is_one_block else _FENCED, _COMMENTS_AND_EXAMPLES):
        text = pattern.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)
    return text


def mask_quotations(paragraph: str) -> str:
    """Mask variables and quotations. A quotation's final period stays, as it may end the sentence."""

    def mask_match(match: re.Match[str]) -> str:
        terminator = "." if match[0][-2] in ".?!" else MASK_CHARACTER
        return MASK_CHARACTER * (len(match[0]) - 1) + terminator

    return _QUOTED.sub(mask_match, VARIABLE.sub(lambda match: MASK_CHARACTER * len(match[0]), paragraph))


_SENTENCE_END = re.compile(
    r"(?<!\be\.g)(?<!\bi\.e)(?<!\b[MD]r)(?<!\bMs)(?<!\bMrs)(?<!\bvs)[.!?][*)]*(?=\s+[^a-z\s])"
)
_LABEL = re.compile(r"([^:,.]{1,70}): +(?=\S)")
_PARENTHETICAL = re.compile(r"\([^()]*\)")


@dataclass(frozen=True, eq=False)
class Sentence:
    start: int
    end: int
    text: str
    """Model input: one line, without markup or variables."""
    masked_text: str
    """Regex input: with markup, and with quotations masked."""
    paragraph: Paragraph
    opens_paragraph: bool
    inherited_scope: str
    characters_after: int
    """The number of characters in the prompt after this sentence."""

    @cached_property
    def normalized(self) -> str:
        """`masked_text` in lower case, without markup or parentheses."""
        return " ".join(_PARENTHETICAL.sub("", self.masked_text).replace("*", "").lower().split())

    @cached_property
    def label(self) -> str:
        """The text before a colon, as in `Gold members: no fee`."""
        match = _LABEL.match(self.normalized)
        return match[1] if match else ""

    @property
    def scope(self) -> str:
        """The label or lead-in that limits where this sentence applies."""
        return self.label or self.inherited_scope

    @cached_property
    def words(self) -> list[str]:
        return split_words(self.normalized)

    @cached_property
    def stems(self) -> frozenset[str]:
        return extract_stems(self.text)

    @cached_property
    def keywords(self) -> str:
        """The content words, which give the topic without the polarity."""
        return " ".join(extract_content_words(self.text))

    @cached_property
    def is_directive(self) -> bool:
        return is_directive(self.normalized.removeprefix(self.label))

    @cached_property
    def is_prohibition(self) -> bool:
        """Whether the main clause, or a lead-in such as `Never:`, is negated."""
        lead_in = self.paragraph.lead_in.lower()
        is_listed = len(lead_in) < 30 and is_negated(lead_in)
        return is_listed or is_negated(extract_main_clause(self.normalized))

    @cached_property
    def condition(self) -> frozenset[str]:
        """The stems of the label and the conditional clauses."""
        return extract_stems(f"{self.label} {extract_conditions(self.normalized)}")


def parse_sentences(text: str) -> list[Sentence]:
    visible = mask_non_instructions(text)
    untagged = mask_tags(visible)
    sentences: list[Sentence] = []
    for paragraph in parse_paragraphs(visible):
        paragraph_text = untagged[paragraph.start : paragraph.end]
        masked_text, scope, offset = mask_quotations(paragraph_text), paragraph.lead_in, paragraph.start
        for index, (start, end) in enumerate(_find_sentence_spans(masked_text)):
            sentence = Sentence(
                start=offset + start,
                end=offset + end,
                text=" ".join(re.sub(r"[*`]", "", VARIABLE.sub("X", paragraph_text[start:end])).split()),
                masked_text=" ".join(masked_text[start:end].split()),
                paragraph=paragraph,
                opens_paragraph=index == 0,
                inherited_scope=scope,
                characters_after=len(text) - offset - end,
            )
            sentences.append(sentence)
            scope = sentence.scope
    return sentences


def _find_sentence_spans(paragraph: str) -> Iterator[tuple[int, int]]:
    start = 0
    for end in (*(match.end() for match in _SENTENCE_END.finditer(paragraph)), len(paragraph)):
        piece = paragraph[start:end]
        if re.search(r"[^\W\d_]", piece):
            yield end - len(piece.lstrip()), end
        start = end
