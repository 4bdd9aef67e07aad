"""Parses the text of an order line: item names, counts and modifier actions."""

import re
from collections.abc import Collection
from functools import lru_cache

from rig.text.language import WORD, fold_text, get_language, parse_word_set
from rig.text.numbers import spell_cardinal

_ACTION_PREFIXES = {
    "add": ("add", "with", "plus"),
    "no": ("no", "without", "hold the", "hold", "remove", "minus"),
    "extra": ("extra", "xtra"),
    "light": ("light", "easy on the", "easy", "less"),
    "side": ("side of", "on the side"),
}
_ACTION_SYNONYMS = {
    "add": ("added", "regular", "normal", "default", "yes", "include"),
    "no": ("none", "removed", "exclude", "excluded", "omit"),
    "extra": ("more",),
    "light": ("lite",),
    "side": ("side", "on side"),
}
_ACTION_BY_WORD = {
    word: action
    for table in (_ACTION_PREFIXES, _ACTION_SYNONYMS)
    for action in table
    for word in table[action]
}
ACTIONS = list(_ACTION_BY_WORD)

_ACTION_PREFIX = re.compile(
    rf"({'|'.join(word for words in _ACTION_PREFIXES.values() for word in words)}):? (?=\S)", re.I | re.A
)
_ON_THE_SIDE = re.compile(r",? \(?on (?:the )?side\)?$", re.IGNORECASE)
_COUNTS = {spell_cardinal(n): n for n in range(1, 13)}
_COUNT_FIRST = re.compile(rf"(\d{{1,6}}|an?|{'|'.join(_COUNTS)})(?: ?[x\u00d7])? (\S.*)", re.IGNORECASE)
_COUNT_LAST = re.compile(r" [x\u00d7] ?(\d{1,6})$", re.IGNORECASE)
_SIZE_UNITS = parse_word_set(
    "piece pc pcs inch in oz ounce lb pound liter litre l ml pack count ct percent up"
)
_TOKEN = rf"\d+(?:[./]\d+)*|{WORD}"  # slow to compile, so compiled on first use
_PLURALS = (
    ("s", ""),
    ("ies", "y"),
    ("ves", "f"),
    ("ves", "fe"),
    *((f"{end}es", end) for end in ("o", "ch", "sh", "x", "ss")),
)


@lru_cache(maxsize=4096)
def get_name_forms(name: str) -> frozenset[str]:
    """Two names match if they share a form. Case, spacing, punctuation and plurals are ignored."""
    words = re.findall(_TOKEN, fold_text(name, get_language("en")).replace("&", " and ").replace("'", ""))
    joined = "".join(f"{word} " if word[0].isdigit() else word for word in words) or name
    endings = _PLURALS if words and len(words[-1]) > 3 and not joined.endswith("ss") else ()
    return frozenset(
        [joined, *(joined.removesuffix(end) + stem for end, stem in endings if joined.endswith(end))]
    )


@lru_cache(maxsize=4096)
def get_action(word: str) -> str | None:
    return _ACTION_BY_WORD.get(_normalize_separators(word).lower())


@lru_cache(maxsize=4096)
def split_actions(phrase: str) -> tuple[frozenset[str], str]:
    """`extra sauce on the side` gives `({extra, side}, "sauce")`. The default action `add` is omitted."""
    actions, name = set(), _normalize_separators(phrase)
    if side := _ON_THE_SIDE.search(name):
        actions, name = {"side"}, name[: side.start()]
    offset = 0
    while "no" not in actions and (prefix := _ACTION_PREFIX.match(name, offset)):
        actions.add(_ACTION_BY_WORD[prefix[1].casefold()])
        offset = prefix.end()
    return frozenset(actions - {"add"}), name[offset:] if actions else phrase


def format_modifier(name: str, actions: Collection[str]) -> str:
    leading = sorted(set(actions) - {"add", "side"})
    return " ".join([*leading, name, *(["on the side"] if "side" in actions else [])])


@lru_cache(maxsize=4096)
def split_count(phrase: str) -> tuple[int, str] | None:
    """Return the count and name in `2 burgers` or `burger x2`, or None for `10 piece nuggets`."""
    phrase = " ".join(phrase.split())
    if last := _COUNT_LAST.search(phrase):
        return int(last[1]), phrase[: last.start()]
    first = _COUNT_FIRST.fullmatch(phrase)
    if not first or first[2].split()[0].lower().rstrip(".") in _SIZE_UNITS:
        return None
    count = first[1].lower()
    return int(count) if count.isdigit() else _COUNTS.get(count, 1), first[2]


def _normalize_separators(text: str) -> str:
    return " ".join(text.replace("_", " ").replace("-", " ").split())
