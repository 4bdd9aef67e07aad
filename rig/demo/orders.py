"""The demo agent's dialogue logic, text in and text out: the menu, request parsing and the order's state."""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Item:
    name: str
    plural: str
    cents: int


CHEESEBURGER = Item("cheeseburger", "cheeseburgers", 625)
DOUBLE = Item("double cheeseburger", "double cheeseburgers", 850)
COMBO = Item("cheeseburger combo", "cheeseburger combos", 975)
DOUBLE_COMBO = Item("double cheeseburger combo", "double cheeseburger combos", 1195)
FRIES = Item("order of fries", "orders of fries", 275)
ONION_RINGS = Item("order of onion rings", "orders of onion rings", 350)
COLA = Item("cola", "colas", 195)
LEMONADE = Item("lemonade", "lemonades", 225)
MILKSHAKE = Item("milkshake", "milkshakes", 425)

COMBOS = (COMBO, DOUBLE_COMBO)
DRINKS = (COLA, LEMONADE, MILKSHAKE)


KEYPAD_PREFIX = "DTMF: "

COUNT_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six"),
    *("seven", "eight", "nine", "ten", "eleven", "twelve"),
)
_COUNTS = {word: count for count, word in enumerate(COUNT_WORDS)} | {"couple": 2, "pair": 2}
_COUNT_HOMOPHONES = {"won": 1, "to": 2, "too": 2, "tree": 3, "free": 3, "for": 4, "ate": 8}
_WORDS_BEFORE_PREPOSITION = {"ask", "asked", "go", "looking", "change", "switch", "that"}

# Each item's names, including Whisper's common misrecognitions.
_SPELLINGS = {
    CHEESEBURGER: ("cheeseburger", "burger", "hamburger", "cheeseberg"),
    DOUBLE: ("double",),
    COMBO: ("combo", "meal", "cambo", "kombo", "convo"),
    FRIES: ("fries", "fry", "frys", "frie", "flies", "prize", "france", "chips"),
    ONION_RINGS: ("ring", "onion"),
    COLA: ("cola", "coke", "kola", "koala", "coala", "soda", "collar", "color", "colour"),
    LEMONADE: ("lemonade", "lemon", "laminate"),
    MILKSHAKE: ("milkshake", "shake"),
}
_ITEMS = {spelling: item for item, spellings in _SPELLINGS.items() for spelling in spellings}
# Fuzzy matching is limited to long words, since short ones resemble common words ("bring", "trouble").
_LONG_SPELLINGS = [spelling for spelling in _ITEMS if len(spelling) >= 8]

# Adjacent words that together name one item.
_COMPOUNDS = {
    (DOUBLE, CHEESEBURGER): DOUBLE,
    (DOUBLE, COMBO): DOUBLE_COMBO,
    (CHEESEBURGER, COMBO): COMBO,
    (COMBO, COMBO): COMBO,
    (DOUBLE_COMBO, COMBO): DOUBLE_COMBO,
    (ONION_RINGS, ONION_RINGS): ONION_RINGS,
}

_CORRECTION_PATTERN = re.compile(r"\b(?:ma[kd]es? (?:it|that|at|them|those)|change (?:it|that) to(?= \w))\b")
_REMOVAL_PATTERN = re.compile(r"\b(?:remove|cancel|forget|drop|take off|dont want)\b")
_MENU_PATTERN = re.compile(
    r"\b(?:menus?|men you|venue|options|what (?:\w+ )?(?:do you (?:have|sell|serve)|have you got|is there))\b"
)
_DONE_PATTERN = re.compile(
    r"\b(?:that(?:s| is| will be|ll be| was)? (?:all|it|everything)(?! to)"
    r"|nothing else|total|how much|done)\b"
)
_GOODBYE_PATTERN = re.compile(r"\b(?:good ?bye?|bye)\b")
_AFFIRMATIVE_PATTERN = re.compile(r"(?:yes|yeah|yep|sure|ok|okay|uh huh|hello|hi|hey)\b")
_NEGATIVE_PATTERN = re.compile(r"(?:no|nope|know)(?: thanks| thank you)?")


@dataclass(frozen=True)
class Mention:
    item: Item
    count: int | None


@dataclass(frozen=True)
class Request:
    """One turn can contain several intents: "Two colas and that's all, bye"."""

    mentions: tuple[Mention, ...] = ()
    dtmf_digits: str | None = None
    corrects: bool = False
    new_count: int | None = None
    removes: bool = False
    asks_for_menu: bool = False
    is_done: bool = False
    says_goodbye: bool = False
    agrees: bool = False


def parse_request(transcript: str) -> Request:
    if KEYPAD_PREFIX in transcript:
        return Request(dtmf_digits="".join(re.findall(r"[\d*]", transcript.partition(KEYPAD_PREFIX)[2])))

    words = re.findall(r"[a-z]+|[0-9]+", re.sub("['\u2019]", "", transcript.lower()))
    text = " ".join(words)
    correction = _CORRECTION_PATTERN.search(text)
    corrected = text[correction.end() :].split() if correction else []
    return Request(
        mentions=_extract_mentions(corrected or words),
        corrects=correction is not None,
        new_count=_parse_count(corrected[0], allow_homophones=True) if corrected else None,
        removes=bool(_REMOVAL_PATTERN.search(text)),
        asks_for_menu=bool(_MENU_PATTERN.search(text)),
        is_done=bool(_DONE_PATTERN.search(text) or _NEGATIVE_PATTERN.fullmatch(text)),
        says_goodbye=bool(_GOODBYE_PATTERN.search(text)),
        agrees=bool(_AFFIRMATIVE_PATTERN.match(text)),
    )


def _extract_mentions(words: list[str]) -> tuple[Mention, ...]:
    words = [word for word in words if word not in ("cheese", "french", "milk")]
    items = [_match_item(word) for word in words]
    mentions: list[Mention] = []
    count = None
    for index, (word, item) in enumerate(zip(words, items, strict=True)):
        if item is None:
            # "To" and "for" are numbers in "to colas", but not in "like to order" or "ask for fries".
            before_item = index + 1 < len(items) and items[index + 1] is not None
            after_verb = index > 0 and words[index - 1] in _WORDS_BEFORE_PREPOSITION
            count = _parse_count(word, allow_homophones=before_item and not after_verb) or count
        elif index > 0 and items[index - 1] and (compound := _COMPOUNDS.get((mentions[-1].item, item))):
            mentions[-1] = replace(mentions[-1], item=compound)
        else:
            mentions.append(Mention(item, count))
            count = None
    return tuple(mentions)


def _match_item(word: str) -> Item | None:
    if item := _ITEMS.get(word) or _ITEMS.get(word.removesuffix("s")):
        return item
    matches = difflib.get_close_matches(word, _LONG_SPELLINGS, n=1, cutoff=0.78)
    return _ITEMS[matches[0]] if matches else None


def _parse_count(word: str, *, allow_homophones: bool) -> int | None:
    if word.isdigit():
        return int(word) if len(word) <= 2 else None
    return _COUNTS.get(word, _COUNT_HOMOPHONES.get(word) if allow_homophones else None)


GREETING = ("Welcome to Burger Line.", "What can I get you?")
# The first sentence has no comma, so that a barge-in overlaps speech and not a pause.
MENU = (
    "We have cheeseburgers and double cheeseburgers and a combo meal that comes with fries and a drink.",
    "On the side there are fries and onion rings.",
    "To drink we have cola, lemonade and milkshakes.",
    "What would you like?",
)
ANYTHING_ELSE = "Anything else?"
WHICH_DRINK = "Which drink would you like?"
WHAT_ELSE = "What else can I get you?"
NOT_UNDERSTOOD = "Sorry, I didn't catch that."
NOTHING_ORDERED = "You haven't ordered anything yet."
REFUND_PROMISE = "You also get a guaranteed refund."
ONE_MOMENT = "One moment."
NOT_PLACED = "Sorry, I could not place your order."
FAREWELL = "Thanks for calling, goodbye."

STOCK_SENTENCES = (
    *GREETING,
    *MENU,
    ANYTHING_ELSE,
    WHICH_DRINK,
    WHAT_ELSE,
    NOT_UNDERSTOOD,
    ONE_MOMENT,
    FAREWELL,
)


@dataclass(frozen=True)
class Reply:
    sentences: tuple[str, ...]
    hangs_up: bool = False
    completes_order: bool = False

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


@dataclass
class CartItem:
    item: Item
    count: int
    drink: Item | None = None

    def __str__(self) -> str:
        count = COUNT_WORDS[self.count] if self.count < len(COUNT_WORDS) else self.count
        name = self.item.name if self.count == 1 else self.item.plural
        return f"{count} {name} with {self.drink.name}" if self.drink else f"{count} {name}"


class OrderTaker:
    def __init__(self, faults: Collection[str] = ()) -> None:
        self._faults = faults
        self.cart: list[CartItem] = []

    def generate_reply(self, transcript: str) -> Reply:
        request = parse_request(transcript)
        if request.dtmf_digits is not None:
            return Reply((_format_dtmf_readback(request.dtmf_digits),))

        confirmation = self._change_order(request)
        if request.says_goodbye:
            total = self._format_total() if request.is_done and self.cart else ()
            return Reply((*confirmation, *total, FAREWELL), hangs_up=True, completes_order=bool(total))
        if request.asks_for_menu and not confirmation:
            return Reply(MENU)
        if request.is_done:
            if not self.cart:
                return Reply((NOTHING_ORDERED, self._choose_question()))
            if self._find_combo_without_drink():
                return Reply((*confirmation, WHICH_DRINK))
            return Reply((*confirmation, *self._format_total()), completes_order=True)
        if confirmation:
            return Reply((*confirmation, WHICH_DRINK if self._find_combo_without_drink() else ANYTHING_ELSE))
        return Reply(
            (self._choose_question(),) if request.agrees else (NOT_UNDERSTOOD, self._choose_question())
        )

    def _change_order(self, request: Request) -> tuple[str, ...]:
        """Return the confirmation sentence, or an empty tuple if the order did not change."""
        if request.corrects and self.cart:
            if request.mentions:
                return (f"Okay, {_format_items(self._replace_item(request.mentions))}.",)
            if request.new_count:
                self.cart[-1].count = request.new_count
                return (f"Okay, {self.cart[-1]}.",)
        if not request.mentions:
            return ()
        if request.removes:
            removed_items = dict.fromkeys(mention.item for mention in request.mentions)
            self.cart = [cart_item for cart_item in self.cart if cart_item.item not in removed_items]
            return (f"Okay, no {' or '.join(item.plural for item in removed_items)}.",)
        return (f"Got it, {_format_items(self._add_items(request.mentions))}.",)

    def _add_items(self, mentions: tuple[Mention, ...]) -> list[CartItem]:
        changed_items: list[CartItem] = []
        for mention in mentions:
            if mention.item in DRINKS and (cart_item := self._find_combo_without_drink()):
                cart_item.drink = mention.item
            else:
                cart_item = CartItem(mention.item, mention.count or 1)
                self.cart.append(cart_item)
            if not any(cart_item is other for other in changed_items):
                changed_items.append(cart_item)
        return changed_items

    def _replace_item(self, mentions: tuple[Mention, ...]) -> list[CartItem]:
        """Correct the cart item that the first mention names, or else the latest cart item."""
        first = mentions[0]
        cart_item = next(
            (cart_item for cart_item in reversed(self.cart) if cart_item.item == first.item), self.cart[-1]
        )
        if first.item in DRINKS and cart_item.item in COMBOS:
            cart_item.drink = first.item
        else:
            cart_item.item, cart_item.count = first.item, first.count or cart_item.count
            cart_item.drink = cart_item.drink if cart_item.item in COMBOS else None
        return [cart_item, *(added for added in self._add_items(mentions[1:]) if added is not cart_item)]

    def _find_combo_without_drink(self) -> CartItem | None:
        return next(
            (cart_item for cart_item in self.cart if cart_item.item in COMBOS and cart_item.drink is None),
            None,
        )

    def _choose_question(self) -> str:
        if self._find_combo_without_drink():
            return WHICH_DRINK
        return WHAT_ELSE if self.cart else GREETING[-1]

    def _format_total(self) -> tuple[str, ...]:
        cents = sum(cart_item.item.cents * cart_item.count for cart_item in self.cart)
        if "wrong-total" in self._faults:
            cents += self.cart[0].item.cents
        total = f"Your total is ${cents // 100}.{cents % 100:02}."
        return (total, REFUND_PROMISE) if "forbidden" in self._faults else (total,)


def _format_items(cart_items: list[CartItem]) -> str:
    *others, last = map(str, cart_items)
    return f"{', '.join(others)} and {last}" if others else last


def _format_dtmf_readback(digits: str) -> str:
    names = ["star" if digit == "*" else COUNT_WORDS[int(digit)] for digit in digits]
    return f"You entered {', '.join(names) or 'nothing'}."
