"""The Twilio agent of `bench_held_out.py`. Run it as `held_out_agent.py PORT ROUND`.

Each call's `report` parameter selects a case, and its `variant` parameter is `faulty` or `twin`.
"""

import asyncio
import json
import sys

from held_out.audio import render_text
from held_out.cases import CASES, ROUNDS, VOICE_BY_REPORT
from held_out.healthy import HealthyAgent
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed


def prepare_speech(round_number: int) -> int:
    """Synthesize or load all of the round's agent speech, and return the number of distinct utterances."""
    utterances = {
        (text, VOICE_BY_REPORT[case.report])
        for case in ROUNDS[round_number]
        for is_faulty in (False, True)
        for text in case.get_script(is_faulty).list_texts()
    }
    for text, voice in sorted(utterances):
        render_text(text, voice)
    return len(utterances)


async def handle_call(socket: ServerConnection) -> None:
    try:
        await socket.recv()
        start = json.loads(await socket.recv())["start"]
        parameters = start["customParameters"]
        case, is_faulty = CASES[parameters["report"]], parameters["variant"] == "faulty"
        agent_class = case.faulty_agent if is_faulty else HealthyAgent
        script, voice = case.get_script(is_faulty), VOICE_BY_REPORT[case.report]
        await agent_class(socket, start["streamSid"], script, voice).run_call()
    except* ConnectionClosed, EOFError:
        pass


async def serve_calls(port: int) -> None:
    async with serve(handle_call, "127.0.0.1", port, compression=None) as server:
        await server.serve_forever()


if __name__ == "__main__":
    prepare_speech(int(sys.argv[2]))
    asyncio.run(serve_calls(int(sys.argv[1])))
