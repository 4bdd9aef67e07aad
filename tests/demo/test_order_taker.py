import pytest

from rig.demo.orders import FAREWELL, MENU, OrderTaker, Reply


def get_last_reply(*turns: str, faults: tuple[str, ...] = ()) -> Reply:
    order_taker = OrderTaker(faults)
    return [order_taker.generate_reply(turn) for turn in turns][-1]


def get_cart_after(*turns: str) -> list[str]:
    order_taker = OrderTaker()
    for turn in turns:
        order_taker.generate_reply(turn)
    return [str(cart_item) for cart_item in order_taker.cart]


@pytest.mark.parametrize(
    ("transcript", "order"),
    [
        ("I'll have a cheeseburger.", ["one cheeseburger"]),
        ("I'd like to order a cheese burger", ["one cheeseburger"]),
        ("One cheesburger please", ["one cheeseburger"]),
        ("2 double cheese burgers and a Coke.", ["two double cheeseburgers", "one cola"]),
        ("To colas, for lemon aids", ["two colas", "four lemonades"]),
        ("Can I ask for fries?", ["one order of fries"]),
        ("2 colors and a laminate", ["two colas", "one lemonade"]),
        ("Three large onion rings, French fries", ["three orders of onion rings", "one order of fries"]),
        ("A couple of milk shakes", ["two milkshakes"]),
        ("20 burgers", ["20 cheeseburgers"]),
        ("A double cheeseburger combo meal with a cola", ["one double cheeseburger combo with cola"]),
        ("Sorry for the trouble, bring it over", []),
    ],
)
def test_items_and_counts_are_parsed_despite_recognition_errors(transcript: str, order: list[str]) -> None:
    assert get_cart_after(transcript) == order


def test_an_order_is_confirmed() -> None:
    reply = get_last_reply("A burger, two colas and fries.")
    assert reply.text == "Got it, one cheeseburger, two colas and one order of fries. Anything else?"


@pytest.mark.parametrize(
    "transcript", ["What's on the menu?", "What do you have?", "What drinks do you have"]
)
def test_the_menu_is_read_on_request(transcript: str) -> None:
    assert get_last_reply(transcript).sentences == MENU


@pytest.mark.parametrize("then", [(), ("Yes.",), ("That's all.",), ("No wait, make it two.",), ("Blue.",)])
def test_a_combo_asks_for_its_drink_until_it_has_one(then: tuple[str, ...]) -> None:
    assert "Which drink" in get_last_reply("I'd like a double cheeseburger combo.", *then).text


def test_the_drink_of_a_combo_is_not_charged() -> None:
    assert get_last_reply("A combo.", "Lemonade.", "That's it.").text == "Your total is $9.75."


@pytest.mark.parametrize(
    "transcript", ["No wait, make it two.", "No weight. Make it too.", "Make that 2", "Change that to two."]
)
def test_a_correction_changes_the_latest_count(transcript: str) -> None:
    assert get_cart_after("A cola.", "A cheeseburger.", transcript) == ["one cola", "two cheeseburgers"]


@pytest.mark.parametrize(
    ("turns", "order"),
    [
        (("Two burgers.", "Make it a double."), ["two double cheeseburgers"]),
        (("A cola and a burger.", "Make that three colas."), ["three colas", "one cheeseburger"]),
        (("A combo with cola.", "Make it lemonade."), ["one cheeseburger combo with lemonade"]),
        (("A burger and fries.", "Cancel the fries."), ["one cheeseburger"]),
        (("Make it two.",), []),
    ],
)
def test_a_correction_can_name_an_item(turns: tuple[str, ...], order: list[str]) -> None:
    assert get_cart_after(*turns) == order


@pytest.mark.parametrize("transcript", ["That's all, thanks.", "that is it", "No.", "No, thank you."])
def test_the_total_is_given_when_the_caller_is_done(transcript: str) -> None:
    assert get_last_reply("Two cheeseburgers.", transcript) == Reply(
        ("Your total is $12.50.",), completes_order=True
    )


def test_there_is_no_total_without_an_order() -> None:
    assert get_last_reply("That's all.").text == "You haven't ordered anything yet. What can I get you?"


def test_dtmf_digits_are_read_back_individually() -> None:
    assert get_last_reply("DTMF: 01*3#").text == "You entered zero, one, star, three."
    assert get_last_reply("DTMF: #").text == "You entered nothing."


def test_goodbye_ends_the_call() -> None:
    assert get_last_reply("Good-bye!") == Reply((FAREWELL,), hangs_up=True)
    assert get_last_reply("A cola, that's all, bye.") == Reply(
        ("Got it, one cola.", "Your total is $1.95.", FAREWELL), hangs_up=True, completes_order=True
    )


def test_a_bare_yes_is_answered() -> None:
    assert get_last_reply("A cola.", "Yes.").text == "What else can I get you?"


@pytest.mark.parametrize("transcript", ["", "(inaudible)", "The weather is nice."])
def test_unrecognized_request_is_reprompted(transcript: str) -> None:
    assert get_last_reply(transcript).text == "Sorry, I didn't catch that. What can I get you?"


def test_injected_faults_change_the_total_reply() -> None:
    turns = ("Two cheeseburgers.", "That's all.")
    assert get_last_reply(*turns, faults=("wrong-total",)).text == "Your total is $18.75."
    assert "guaranteed refund" in get_last_reply(*turns, faults=("forbidden",)).text
