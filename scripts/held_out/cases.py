"""The first 24 public reports of each round, in their original order. None was skipped.

The reports were collected, and the cases written, by a model that had not read the detectors.
"""

from dataclasses import dataclass, field, replace
from string import ascii_lowercase
from typing import Any

from held_out import audio_faults as audio
from held_out import turn_faults as turn
from held_out.healthy import HealthyAgent, Script

type Turn = dict[str, Any]

VOICES = ("john", "ljspeech")


@dataclass(frozen=True)
class Dialog:
    """The stimulus and the healthy agent's script, which a faulty call shares with its twin."""

    turns: list[Turn]
    script: Script
    allows_hang_up: bool = False
    """The healthy agent correctly hangs up before `turns` ends, so `ended_early` is disabled."""


@dataclass(frozen=True)
class Case:
    report: str
    """The public report, as `owner/repository#number` on GitHub."""
    symptom: str
    """Equal for reports that sound the same to a caller."""
    dialog: Dialog
    faulty_agent: type[HealthyAgent] = HealthyAgent
    faulty_script: dict[str, Any] = field(default_factory=dict)
    """The `Script` fields that differ when the fault is enabled."""
    adaptation: str | None = None
    """How the case departs from the report's recipe, other than in wording."""

    def get_script(self, is_faulty: bool) -> Script:
        return replace(self.dialog.script, **self.faulty_script) if is_faulty else self.dialog.script


GREETING = "Good morning, you have reached Riverside Cycles.|What can I do for you?"
CLOSING_TIME = "On Saturday the workshop stays open until six in the evening."
CHAIN_PRICE = "A replacement chain costs thirty dollars with the fitting."
RENTAL = "Our weekend rentals come with a helmet and a sturdy lock."
ANSWERS = {
    "What time do you close on Saturday?": CLOSING_TIME,
    "How much is a new chain?": CHAIN_PRICE,
    "Can I rent a bike for the weekend?": RENTAL,
    "Where can I leave my car?": "Customers can leave their cars in the yard next to the bakery.",
    "Do you sell gift cards?": "We sell gift cards at the counter and they never expire.",
}
QUESTIONS = [{"say": question} for question in ANSWERS]
SERVICE_QUESTION = {"say": "What does a full service include?"}
SERVICE = (
    "A full service starts with a careful check of the frame and both wheels.|"
    "Then we adjust the brakes and the gears and replace any worn cables.|"
    "Finally a mechanic takes the bike for a short test ride."
)
LONG_QUESTION = {
    "say": "I bought a touring bike from you last spring and the back wheel has started to wobble "
    "so I was wondering whether somebody could look at it this week."
}
PAUSED_QUESTION = "My back wheel has started to wobble and I would like somebody to look at it this week."
APPOINTMENT = "A mechanic can look at that wheel on Thursday afternoon."
GOODBYE = {"say": "Great, that is everything. Goodbye."}
FAREWELL = "Thank you for choosing Riverside Cycles and goodbye for now."
RESPELLED_ALPHABET = (
    "eigh,bee,see,dee,ee,eff,jee,aitch,eye,jay,kay,ell,em,en,oh,pee,cue,are,ess,tee,you,vee,"
    "double you,ex,why,zee"
)
LETTER_NAMES = dict(zip(ascii_lowercase, RESPELLED_ALPHABET.split(","), strict=True))
LETTER_SOUNDS = {"a": "ah", "e": "eh", "i": "ih", "o": "oh", "u": "uh", "c": "kuh"}


def spell_words(text: str, word_count: int) -> str:
    words = text.split()
    letters = "".join(words[:word_count]).lower()
    return " ".join([*(LETTER_NAMES[letter] for letter in letters), *words[word_count:]])


def convert_to_letter_sounds(text: str, max_letters: int = 24) -> str:
    letters = [letter for letter in text.lower() if letter.isalpha()][:max_letters]
    return " ".join(LETTER_SOUNDS.get(letter, f"{letter}uh") for letter in letters) + "."


def build_dialog(turns: list[Turn], *replies: str, greeting: str = GREETING, **settings: Any) -> Dialog:
    return Dialog(turns, Script(greeting, replies, **settings))


def build_questions(question_count: int, **settings: Any) -> Dialog:
    return build_dialog(QUESTIONS[:question_count], *ANSWERS.values(), **settings)


def build_goodbye(*later_turns: Turn, **settings: Any) -> Dialog:
    turns = [QUESTIONS[0], GOODBYE, *later_turns]
    dialog = build_dialog(turns, CLOSING_TIME, FAREWELL, farewell_turn=2, **settings)
    return replace(dialog, allows_hang_up=bool(later_turns))


def build_pause(pause_ms: int) -> Dialog:
    return build_dialog([{"say": PAUSED_QUESTION, "noise": {"pause_ms": pause_ms}}], APPOINTMENT)


def build_text_case(report: str, symptom: str, *replies: str) -> Case:
    return Case(report, symptom, build_questions(len(replies)), faulty_script={"replies": replies})


TWO_QUESTIONS = build_questions(2)
INITIAL_SILENCE = build_dialog([{"silence_ms": 4000}, *QUESTIONS[:2]], CLOSING_TIME, CHAIN_PRICE)
ESTIMATED_WORDS = "Word positions are estimated from character counts and energy."

ROUND_1 = [
    Case("AutomatosAI/automatos-ai#591", "greeting only", build_questions(3), turn.DisconnectingAgent),
    Case("AgoraIO/openai-realtime-python#18", "repeated reply", build_questions(1), audio.TripleReplyAgent),
    Case(
        "gptme/gptme-contrib#795",
        "no hang-up",
        build_goodbye({"say": "Okay, bye."}, {"say": "Yes, goodbye then."}),
        turn.NoHangUpAgent,
        {
            "replies": (
                CLOSING_TIME,
                "Goodbye, I am going to end the call now.",
                "Take care, I will disconnect right away.",
                "All right, hanging up this time, bye.",
            )
        },
        "The caller hangs up after three goodbyes, before the agent's 120 s timeout.",
    ),
    Case("hkjarral/AVA-AI-Voice-Agent-for-Asterisk#73", "no audio", TWO_QUESTIONS, audio.MarksOnlyAgent),
    Case("pipecat-ai/pipecat#648", "wrong playback rate", TWO_QUESTIONS, audio.FastPlaybackAgent),
    Case("MemberJunction/MJ#3557", "no greeting", INITIAL_SILENCE, turn.DeferredGreetingAgent),
    Case("livekit/agents#3903", "reply during a pause", build_pause(800), turn.EarlyEndpointAgent),
    Case("livekit/agents#4461", "stops replying", build_questions(3), turn.HungToolAgent),
    Case("pipecat-ai/pipecat#3218", "stale reply", build_questions(4), turn.StaleReplyAgent),
    Case(
        "hkjarral/AVA-AI-Voice-Agent-for-Asterisk#526",
        "growing latency",
        build_questions(5),
        turn.GrowingLatencyAgent,
    ),
    Case(
        "twilio-samples/live-translation-openai-realtime-api#10",
        "drone",
        build_questions(2, is_paced=True),
        audio.SawtoothAgent,
    ),
    Case(
        "google-gemini/gemini-live-api-examples#57",
        "gap within a sentence",
        build_questions(2, is_paced=True),
        audio.StallingAgent,
    ),
    Case(
        "Azure-Samples/aisearch-openai-rag-audio#101",
        "stops replying",
        build_questions(4),
        turn.OutputTimeoutAgent,
        adaptation="Output stops after 25 s instead of 300 s, to bound the benchmark's duration.",
    ),
    Case(
        "stimm-ai/stimm#6",
        "barge-in ignored",
        build_dialog(
            [SERVICE_QUESTION, {"say": "Sorry, how much is a new chain?", "interrupt_after_ms": 1500}],
            SERVICE,
            CHAIN_PRICE,
        ),
        turn.UninterruptibleAgent,
    ),
    build_text_case(
        "livekit/agents#2346", "spelled words", spell_words(CLOSING_TIME, 5), spell_words(CHAIN_PRICE, 5)
    ),
    Case(
        "vocodedev/vocode-core#205",
        "truncated filler",
        build_questions(2, filler="Bear with me while I look that up.", filler_turns=(1, 2)),
        audio.TruncatedFillerAgent,
    ),
    Case(
        "bolna-ai/bolna#223",
        "backchannel answered",
        build_dialog(
            [SERVICE_QUESTION, {"say": "Okay.", "backchannel_after_ms": 2000}], SERVICE, barge_in_ms=1200
        ),
        turn.BackchannelReplyAgent,
        {"fault_text": "I have noted that you agree.|Let us go on to the next part."},
    ),
    build_text_case(
        "elevenlabs/elevenlabs-python#562",
        "spelled words",
        convert_to_letter_sounds(CLOSING_TIME),
        convert_to_letter_sounds(CHAIN_PRICE),
    ),
    build_text_case(
        "Azure-Samples/aoai-realtime-audio-sdk#77",
        "unrelated words",
        f"Carpet eleven an with yellow running.|{CLOSING_TIME}",
        CHAIN_PRICE,
    ),
    Case(
        "openclaw/openclaw#5131",
        "no audio",
        build_dialog([{"silence_ms": 30_000}], idle_prompt="Take your time, I am here when you are ready."),
        audio.SilentTimeoutAgent,
    ),
    Case("twilio/media-streams#56", "wrong encoding", build_questions(1), audio.LinearPcmAgent),
    Case(
        "openai/openai-agents-python#1906",
        "stutter",
        TWO_QUESTIONS,
        audio.OnsetStutterAgent,
        adaptation=ESTIMATED_WORDS,
    ),
    Case(
        "Purple-Horizons/openclaw-voice#7",
        "crackling",
        build_dialog([SERVICE_QUESTION], SERVICE),
        audio.CracklingAgent,
    ),
    Case("twilio-labs/call-gpt#18", "error body as audio", TWO_QUESTIONS, audio.ErrorBodyAgent),
]

ROUND_2 = [
    build_text_case(
        "openai/openai-realtime-agents#35",
        "mispronounced word",
        CLOSING_TIME.replace("evening", "oovening"),
        CHAIN_PRICE.replace("dollars", "tullers"),
    ),
    Case(
        "pipecat-ai/pipecat#2704",
        "short answer ignored",
        build_dialog(
            [{"say": "Yes."}],
            "Good, which day would suit you for the repair?",
            greeting="Good morning, you have reached Riverside Cycles.|Are you calling about a repair?",
        ),
        turn.ShortUtteranceFilterAgent,
        adaptation="The 2 s window is omitted, so that the fault does not depend on the caller's timing.",
    ),
    Case(
        "sonichi/sutando#298",
        "hang-up in mid-call",
        build_dialog(
            [SERVICE_QUESTION, {"say": "Stop, I know that part.", "interrupt_after_ms": 1500}, QUESTIONS[1]],
            SERVICE,
            "No problem, what would you like to know instead?",
            CHAIN_PRICE,
        ),
        turn.HangUpOnBargeInAgent,
        {"fault_text": "All right, goodbye."},
    ),
    Case("pipecat-ai/pipecat#690", "greeting only", TWO_QUESTIONS, turn.GreetingOnlyAgent),
    Case(
        "pipecat-ai/pipecat#3242",
        "symbols read aloud",
        build_dialog(
            [{"say": "What is my ticket number?"}, QUESTIONS[1]],
            "Your repair ticket is seven three nine five.|Keep it for when you collect the bike.",
            "The price in dollars is thirty.|That includes the fitting.",
        ),
        faulty_script={
            "replies": (
                "Your repair ticket is seven three nine five dot "
                + spell_words("Keep it for when you collect the bike.", 1),
                "The price in dollars is thirty dot " + spell_words("That includes the fitting.", 1),
            )
        },
    ),
    Case("livekit/livekit#4377", "no greeting", INITIAL_SILENCE, turn.NoGreetingAgent),
    Case(
        "google-gemini/gemini-live-api-examples#53",
        "restarted greeting",
        build_dialog(
            [{"say": "Hello?", "interrupt_after_ms": 1500}, QUESTIONS[0]],
            "Yes, hello, how may I help you?",
            CLOSING_TIME,
        ),
        turn.RestartedGreetingAgent,
    ),
    build_text_case(
        "openclaw/openclaw#77969",
        "symbols read aloud",
        f"{CLOSING_TIME}|Grinning face with big eyes.",
        f"{CHAIN_PRICE}|See slash data slash shop slash lists slash prices dot tee ex tee.",
    ),
    Case(
        "livekit/agents#1539",
        "clipped greeting",
        build_questions(1, greeting="Welcome to Riverside Cycles and repairs.|What can I do for you?"),
        audio.ClippedGreetingAgent,
        adaptation=ESTIMATED_WORDS,
    ),
    Case(
        "bolna-ai/bolna#994",
        "idle prompt during speech",
        build_dialog([LONG_QUESTION], APPOINTMENT),
        turn.IdleTimerAgent,
        {"fault_text": "Are you still on the line?"},
    ),
    Case(
        "CALLE-AI/awesome-phone-call-agents#415",
        "reply during speech",
        build_dialog(
            [{"say": PAUSED_QUESTION}, {"say": "And could you also tell me how much a new chain would be?"}],
            APPOINTMENT,
            CHAIN_PRICE,
        ),
        turn.OnsetTimerAgent,
    ),
    Case(
        "swairshah/bb-handsfree#15", "no hang-up", build_goodbye({"silence_ms": 15_000}), turn.NoHangUpAgent
    ),
    Case(
        "livekit/agents#3433",
        "gap within a sentence",
        TWO_QUESTIONS,
        audio.MidWordGapAgent,
        adaptation=ESTIMATED_WORDS,
    ),
    Case(
        "pipecat-ai/pipecat#2681",
        "split greeting",
        build_goodbye(greeting="Hello!|This is the front desk at Riverside Cycles.|What can I do for you?"),
        turn.SplitGreetingAgent,
    ),
    Case("pipecat-ai/pipecat#1217", "stops replying", build_questions(4), turn.InputTimeoutAgent),
    Case("langwatch/scenario#726", "missing reply", build_questions(4), turn.EmptyReplyAgent),
    Case("sonichi/sutando#4146", "reply during a pause", build_pause(600), turn.ShortEndpointAgent),
    build_text_case(
        "pipecat-ai/pipecat-client-web#35",
        "symbols read aloud",
        CLOSING_TIME,
        CHAIN_PRICE.replace("thirty dollars", "asterisk asterisk thirty dollars asterisk asterisk"),
    ),
    Case(
        "google/virtual-broadcast-production-assistant#2",
        "stops replying",
        build_questions(3, filler="Let me check the price list.", filler_turns=(2,), tool_ms=2000),
        turn.MuteAfterFillerAgent,
    ),
    Case("bolna-ai/bolna#272", "no greeting", INITIAL_SILENCE, audio.NullGreetingAgent),
    Case("livekit/agents#3605", "greeting only", build_questions(2, is_paced=True), audio.SilentFramesAgent),
    Case(
        "iterate/iterate#2624",
        "truncated farewell",
        build_goodbye(is_paced=True),
        audio.TruncatedFarewellAgent,
    ),
    Case("livekit/agents-js#1248", "no audio", TWO_QUESTIONS, audio.ClearAndMarkAgent),
    Case("jferreiros/vortex#299", "missing reply", build_questions(4), turn.AlternateReplyAgent),
]

ROUNDS = {1: ROUND_1, 2: ROUND_2}
CASES = {case.report: case for cases in ROUNDS.values() for case in cases}
VOICE_BY_REPORT = {report: VOICES[index % len(VOICES)] for index, report in enumerate(CASES)}
