from rig.production.classification import is_human_request, is_transfer_announcement, normalize_text

HUMAN_REQUESTS = """\
Can I speak to a human?
I'd like to talk with a real person, please.
Representative!
No. Agent, agent, please.
Just get me a manager
Why can\u2019t I talk to someone?
I don't want a robot, I want a human.
Put me through to the front desk
Transfer me.
Is there someone I can talk to?
Could someone call me back
Let me speak to your supervisor
Quiero hablar con una persona
Je voudrais parler à un conseiller
Ich möchte mit einem Mitarbeiter sprechen
Vorrei parlare con un operatore
Quero falar com um atendente
Ik wil een medewerker spreken"""

OTHER_UTTERANCES = """\
Are you a real person?
Am I speaking to a human?
I don't need to talk to a person, just cancel it.
No need to transfer me.
I spoke to an agent yesterday.
I tried to speak to someone last week
I need to talk to my manager first.
A table for one person, please.
Can you transfer me 50 dollars?
I need someone to fix the boiler.
My travel agent booked it.
I want the manager special
Human resources sent me the letter.
No quiero hablar con una persona
Ich will nicht mit einem Mitarbeiter sprechen"""


def test_request_for_human_is_distinguished_from_mention():
    lines = [*HUMAN_REQUESTS.splitlines(), *OTHER_UTTERANCES.splitlines()]
    assert [line for line in lines if is_human_request(normalize_text(line))] == HUMAN_REQUESTS.splitlines()


def test_a_transfer_is_announced_not_offered_or_refused():
    for text in ("I'll transfer you now.", "Okay. Transferring you.", "Please hold while I put you through."):
        assert is_transfer_announcement(normalize_text(text)), text
    for text in ("Shall I transfer you?", "I'm not able to transfer you.", "I'll transfer the money today."):
        assert not is_transfer_announcement(normalize_text(text)), text
