"""A persona's response delay, and its effect on the timing of concurrent scripted calls.

    python scripts/bench_persona.py [--model-ms 0 800] [--beside 20] [--turns 12] [--end-of-turn-ms 700]

The agent is the reference agent, and the model is an endpoint with a fixed delay. The response delay is
measured on the recording: from `end_of_turn_ms` after the agent stops to the persona's first audio. A
persona's speech is never served from the cache.
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import numpy as np

from rig.api import run_suite
from rig.diagnostics.doctor import REPLIES, TURNS, compute_errors, synthesize_replies, write_suite
from rig.diagnostics.ground_truth import ReferenceAgentConfig
from rig.record import Call
from rig.text.dialog_acts import ends_with_filler_phrase

TARGET_WAIT_MS, TARGET_ERROR_MS = 400, 5
LINES = (
    "Yes, that would be fine.",
    "I ordered a lamp last week, and I still have not heard a word about it from anyone.",
    "Could you check again for me?",
    "Well, before we go on, my neighbour told me that you deliver on Saturdays as well.",
    "There will be four of us tonight.",
    "That is not what I was told. The last person I spoke to promised it for this morning.",
)


@contextmanager
def serve_fixed_delay_model(delay_ms: int) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            time.sleep(delay_ms / 1000)
            move = {"action": "say", "text": LINES[len(messages) // 2 % len(LINES)]}
            completion = {"choices": [{"message": {"content": json.dumps(move)}}]}
            with suppress(ConnectionError):  # the request is cancelled if the agent resumes speaking
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(completion).encode())

        def log_message(self, *_: object) -> None: ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def get_response_delays(call: Call, end_of_turn_ms: int) -> list[int]:
    return [
        turn.span[0] - reply.span[1] - end_of_turn_ms
        for reply, turn in pairwise(call.turns)
        if (reply.speaker, turn.speaker) == ("agent", "caller")
    ]


def measure_persona(model_ms: int, options: argparse.Namespace) -> bool:
    rate = 24_000 if options.transport == "realtime" else 8000
    # After a filler phrase the caller waits for `filler_wait_ms`, which would distort the measurement.
    texts = [text for text in REPLIES if not ends_with_filler_phrase(text, "en")]
    replies = synthesize_replies(["en_US-kristin-medium"], rate, texts)
    agent_config = ReferenceAgentConfig(
        rate, replies, delay_s=0.7, stop_s=0.2, paced=False, bed=None, greets=False
    )
    # The scripted calls last as long as the persona's call, so that they overlap it throughout.
    script = {
        "id": "script",
        "turns": TURNS * -(-options.turns * 3 // 2 // len(TURNS)),
        "repeat": options.beside,
    }
    persona = {"id": "persona", "persona": "Ask about your order.", "max_turns": options.turns}
    with tempfile.TemporaryDirectory() as scratch, serve_fixed_delay_model(model_ms) as url:
        directory = Path(scratch)
        suite = write_suite(
            directory,
            agent_config,
            options.transport,
            scenarios=[persona, *[script] * bool(options.beside)],
            personas={"llm": {"base_url": url}},
            concurrency=options.beside + 1,
            end_of_turn_ms=options.end_of_turn_ms,
        )
        run = run_suite(suite, home=directory)
        call, *scripted = run.calls
        errors = compute_errors(run.model_copy(update={"calls": scripted}), directory, agent_config)
    if call.ended.reason != "max_turns":
        print(f"model {model_ms} ms: the persona's call ended with {call.ended.reason}: {call.findings}")
        return False
    waits = get_response_delays(call, options.end_of_turn_ms)
    median, worst = np.percentile(waits, [50, 100]) - model_ms
    spread = f"{median:+.0f} ms at the median, {worst:+.0f} at worst, n={len(waits)}"
    print(f"model {model_ms} ms: first sound, beyond the model's time: {spread}")
    is_met = median <= TARGET_WAIT_MS and not errors.unmatched_count
    for name, errors_ms in (("latency", errors.latency_ms), ("stop time", errors.stop_ms)):
        if errors_ms:
            p95 = np.percentile(np.abs(errors_ms), 95)
            print(f"  {len(scripted)} scripted calls: {name} off by {p95:.1f} ms at p95, n={len(errors_ms)}")
            is_met &= p95 <= TARGET_ERROR_MS
    if errors.unmatched_count:
        print(f"  {errors.unmatched_count} scripted calls could not be held against the truth")
    return bool(is_met)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model-ms", type=int, nargs="+", default=[0, 800])
    parser.add_argument("--transport", default="twilio")
    parser.add_argument("--beside", type=int, default=20)
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--end-of-turn-ms", type=int, default=700)
    options = parser.parse_args()
    met = [measure_persona(model_ms, options) for model_ms in options.model_ms]
    print(f"targets ({TARGET_WAIT_MS} ms, {TARGET_ERROR_MS} ms): {'met' if all(met) else 'MISSED'}")
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
