import pytest

from rig.privacy.erasure import erase_call
from rig.record.call import Origin
from tests.privacy.test_redacting_text import CARD, create_call, redact_dialogue


@pytest.mark.parametrize(
    "dialogue",
    [
        "Hi.|Gift cards?|Cards come in 25, 50, 100, 200 and 500 dollars. We open 9 to 5.",
        "Hi.|I want to pay my bill.|Your last payments were 120, 135, 128 and 142 dollars.",
        "Hi.|What sizes?|We have 30, 32, 34, 36, 38, 40 and 42.",
        "Hi.|Which flights?|Flights 4120, 4388 or 5210 leave today.",
        "Your card number ending in 4242 is blocked. Call 1-800-555-0199 for help.",
        "Hi.|It's +49 30 1234 5678 90",
    ],
)
def test_list_or_phone_number_is_not_redacted_as_a_card(dialogue):
    assert redact_dialogue(dialogue) == dialogue


@pytest.mark.parametrize(
    ("dialogue", "expected"),
    [
        ("We have 4111, 1111, 1111 and 1111 on file.", "We have # on file."),
        ("Your card number is 4532, 1151, 1283 and 3367.", "Your card number is #."),
        ("Hi.|4532, 1151, 1283 and 3367|4532, 1151, 1283 and 3367?", "Hi.|#|#?"),
        (f"Hi.|{CARD} cvv 123, and the amount is 250 dollars", "Hi.|# cvv %, and the amount is 250 dollars"),
        (
            f"Card?|{CARD}|Expiry?|12/29|That is 42 dollars, ready in 15 minutes.",
            "Card?|#|Expiry?|%|That is 42 dollars, ready in 15 minutes.",
        ),
        (
            f"Card number?|{CARD}|The name on it?|Jo Doe|And the code?|737",
            "Card number?|#|The name on it?|Jo Doe|And the code?|#",
        ),
    ],
)
def test_card_next_to_other_numbers_is_redacted(dialogue, expected):
    assert redact_dialogue(dialogue) == expected


@pytest.mark.parametrize(("vendor_id", "expected"), [("in-415-555-0123", None), ("call_8f21", "call_8f21")])
def test_id_containing_the_caller_number_is_erased(vendor_id, expected):
    call = create_call(from_number="+14155550123", origin=Origin(format="csv", key="k", vendor_id=vendor_id))
    after = erase_call(call.model_copy(update={"scenario": vendor_id, "carrier_call_id": vendor_id}))
    assert (after.origin.vendor_id, after.scenario) == (expected, expected or "forgotten-k")
    assert "0123" not in after.model_dump_json(exclude={"started_at"})
