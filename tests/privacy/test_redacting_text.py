import json
import random
from datetime import UTC, datetime

import pytest

from rig.privacy.entities import pseudonymize_phone_number
from rig.privacy.redaction import redact_call
from rig.record import Call, ToolCall, Turn
from rig.record.call import Ending, Origin
from rig.record.turn import Sentence

ALL_ENTITY_TYPES = ("cards", "phones", "emails")
CARD = "4532015112830366"


def create_call(dialogue="", **overrides):
    """`dialogue` has alternating turns separated by `|`, starting with the agent's."""
    turns = [
        Turn(speaker="caller" if index % 2 else "agent", text=text)
        for index, text in enumerate(dialogue.split("|"))
    ]
    fields = {
        "ended": Ending(by="caller", reason="hung_up"),
        "origin": Origin(format="x", key="k"),
    } | overrides
    return Call(id="c", scenario="s", scenario_hash="h", started_at=datetime.now(UTC), turns=turns, **fields)


def redact_dialogue(dialogue, entity_types=("cards",), **overrides):
    text = "|".join(turn.text for turn in redact_call(create_call(dialogue, **overrides), entity_types).turns)
    for placeholder, symbol in {
        "card number": "#",
        "card detail": "%",
        "phone number": "~",
        "e-mail address": "@",
    }.items():
        text = text.replace(f"[{placeholder}]", symbol)
    return text


@pytest.mark.parametrize(
    ("dialogue", "expected"),
    [
        ("Hi.|It's 4532 0151 1283 0366, thanks.", "Hi.|It's #, thanks."),
        ("Hi.|4532-0151-1283-036", "Hi.|#"),
        ("Order number?|4532015112830366", "Order number?|#"),
        ("Hi.|4532|Mm-hm.|0151|Go on.|then 1283|Yes?|366.", "Hi.|#|Mm-hm.|#|Go on.|then #|Yes?|#."),
        (
            "Card number?|Forty-five thirty-two, uh, oh one five one|4532, 0151.|"
            "twelve eighty-three oh three double six",
            "Card number?|#|#.|#",
        ),
        ("Card number?|four five three to, oh one five won, one two ate three", "Card number?|#"),
        (
            "Your card number, then your zip code?|45.32|OK|0151|OK|12:83|OK|0366",
            "Your card number, then your zip code?|#|OK|#|OK|#|OK|#",
        ),
        ("Card number?|4532|OK|Oh, when I've run.|OK|1283 0366", "Card number?|#|OK|#|OK|#"),
        ("The long number?|4532 0151, oh, my battery", "The long number?|#, my battery"),
        (
            f"Card?|{CARD}|Expiry?|March of twenty twenty-nine.|"
            "And the three digits on the back?|It's 737.|737. That is $45.10.",
            "Card?|#|Expiry?|%.|And the three digits on the back?|It's %.|%. That is $45.10.",
        ),
        (
            f"Hi.|{CARD}, 12/29, 737|The one ending in 0366. Your order is 88213.",
            "Hi.|#|The one ending in #. Your order is 88213.",
        ),
        (
            "How will you pay?|49.06.|Go on.|82.78. 66.00.|Got it.|40.2.30",
            "How will you pay?|#.|Go on.|#.|Got it.|#",
        ),
        (
            "Go ahead.|4532|OK|1.51|OK|1283|OK|0366|Anything else?|No, 2 of them.",
            "Go ahead.|#|OK|#|OK|#|OK|#|Anything else?|No, 2 of them.",
        ),
        (
            "Address?|Main Street.|Go ahead.|4532 0151 1283 0367|And the name on it?|Jo Doe",
            "Address?|Main Street.|Go ahead.|#|And the name on it?|Jo Doe",
        ),
        (
            "Hi.|The first four are 4532, the next four are 0151, then 1283 036.",
            "Hi.|The first four are #, the next four are #.",
        ),
        (
            "Hi.|4532 0151|Yes?|Hold on, my dog is at the door.|Sure.|1283 0366",
            "Hi.|#|Yes?|Hold on, my dog is at the door.|Sure.|#",
        ),
        ("The long number?|It's Faw39918132221255.", "The long number?|It's #."),
        ("Card number?|Okay, W10, 5335, S234, W954.", "Card number?|Okay, #, #, #."),
        (
            "Go ahead.|38.56|Got it.|O250|OK|6579|That is $3856, $42 in all.",
            "Go ahead.|#|Got it.|#|OK|#|That is $#, $42 in all.",
        ),
        ("What's the CVV?|seven three seven", "What's the CVV?|%"),
        (
            "Hi.|My order is 551234 and I'll pay with 4532 0151 1283 036",
            "Hi.|My order is 551234 and I'll pay with #",
        ),
        ("Hi.|４５３２ ０１５１ １２８３ ０３６６", "Hi.|#"),  # noqa: RUF001
        (f"Hi.|see pan_{CARD}", "Hi.|see pan_#"),
    ],
)
def test_card_is_redacted_in_any_spoken_form(dialogue, expected):
    assert redact_dialogue(dialogue) == expected


def test_spanish_card_number_is_redacted():
    dialogue = (
        "¿El número de su tarjeta?|cuarenta y cinco treinta y dos, cero uno cinco uno, doce ochenta y tres"
    )
    assert redact_dialogue(dialogue, language="es") == "¿El número de su tarjeta?|#"


@pytest.mark.parametrize(
    "dialogue",
    [
        "Your order number?|5532 0151|Mm-hm.|1283 0367",
        "Tracking number?|9400 1118 9922 3197 4284 90",
        "Which card?|The Visa ending in 7447.|"
        "That is $1,234.56, on 2027-01-04 at 10:30, order 112-4432198-5521334.",
        "The last four digits of your card number?|7447",
        "Your coupon expires on May 24, 2027.|I got a security code, 482913.",
        "Hello.|I lost my debit card.|What's your address?|4120 Main Street, 94107",
        "Press 1, 2 or 3.|One moment. I'd like two 12 inch pizzas for 4 people at 7.",
        "Hi.|Find us at example.com, or meet me at 5.30.",
    ],
)
def test_other_numbers_are_preserved(dialogue):
    assert redact_dialogue(dialogue, ALL_ENTITY_TYPES) == dialogue


@pytest.mark.parametrize(
    ("dialogue", "expected"),
    [
        ("Hi.|I'm on (415) 555-0123, or +44 7700 900123.", "Hi.|I'm on ~, or ~."),
        ("Your phone number?|four one five|415.|triple five, oh one two three", "Your phone number?|~|~.|~"),
        ("Hi.|Write to j.doe+a@mail.example.org, please.", "Hi.|Write to @, please."),
        (
            "Your email?|It's john dot smith 84 at example dot co dot uk, thanks.",
            "Your email?|It's @, thanks.",
        ),
        ("Your e-mail?|j o h n|Yes.|at gmail.com", "Your e-mail?|@|Yes.|@"),
    ],
)
def test_phones_and_emails_are_redacted_only_on_request(dialogue, expected):
    assert (redact_dialogue(dialogue, ALL_ENTITY_TYPES), redact_dialogue(dialogue)) == (expected, dialogue)


def test_only_card_values_are_redacted_in_nested_data():
    preserved = {
        "order_id": 5532998877660367,
        "at": 1798905600123,
        "total": 45.1,
        "payment_id": "credit_card_4421486",
    }
    preserved |= {"share": "0.4532015112830366", "id": "41234567-1234-4366-9123-423456789012", "ok": True}
    arguments = {
        "pay": [{"card": {"number": 4532015112830360, "exp_month": 3, "cvc": "737", "created": 1798905600}}],
        "groups": ["4532", "0151", "1283", "0366"],
        CARD: float(CARD),
        "kept": preserved,
    }
    tool = ToolCall(
        name="charge", arguments=arguments, response=json.dumps({"cardNumber": CARD, "cvv": "737"})
    )
    ended = Ending(by="agent", reason="transfer", target=f"sip:pay@host;card={CARD}")
    call = create_call(tool_calls=[tool], context={"note": f"uses {CARD}"}, notes=[CARD], ended=ended)
    before = call.model_dump_json()

    after = redact_call(call, ["cards"])

    assert after.tool_calls[0].arguments.pop("kept") == preserved
    assert after.tool_calls[0].arguments["pay"][0]["card"] == {
        "number": "[card number]",
        "exp_month": "[card detail]",
        "cvc": "[card detail]",
        "created": 1798905600,
    }
    serialized = after.model_dump_json(exclude={"started_at"})
    assert not any(secret in serialized for secret in ("4532", "0151", "1283", "0366", "737"))
    assert (after.origin.redacted, call.model_dump_json()) == (["cards"], before)


def test_number_is_redacted_across_sentences():
    call = create_call("Hi.|Fine. It's 4532 0151. 1283 0366. Bye.")
    texts = ["Fine.", "It's 4532 0151.", "1283 0366.", "Bye."]
    call.turns[1].sentences = [Sentence(text=text, start_ms=0, end_ms=1) for text in texts]
    redacted_texts = [sentence.text for sentence in redact_call(call, ["cards"]).turns[1].sentences]
    assert redacted_texts == ["Fine.", "It's [card number]", "[card number].", "Bye."]


def test_caller_number_is_pseudonymized_and_redacted_from_the_file_name():
    origin = Origin(format="audio", key="k", file="in_14155550123_a.wav")
    after = redact_call(create_call(from_number="+1 415-555-0123", origin=origin), ["phones"])
    assert (
        after.from_number
        == pseudonymize_phone_number("0014155550123")
        != pseudonymize_phone_number("+14155550124")
    )
    assert after.origin.file == "in_[phone number]_a.wav"


def test_random_numbers_and_labels_do_not_crash_redaction():
    rng = random.Random(1)
    words = "oh double hundred and forty 4532 0 12/29 $ card number cvv at @ dot + ( May ² İ |"
    for _ in range(300):
        call = create_call(" ".join(rng.choices(words.split(), k=30)))
        assert len(redact_call(call, ALL_ENTITY_TYPES).turns) == len(call.turns)
