"""Agents on real loopback sockets, each in a thread of the test's process."""

import json
import threading
from base64 import b64decode, b64encode
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from rig.audio.codecs import MULAW


@contextmanager
def serve_in_thread(server):
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    try:
        yield server.socket.getsockname()[1]
    finally:
        server.shutdown()
        server.socket.close()


def serve_websocket(handler, **options):
    def handle(socket):
        with suppress(ConnectionClosed):
            handler(socket)

    return serve_in_thread(serve(handle, "127.0.0.1", 0, **options))


def serve_http(respond):
    """`respond` takes the request, with its `body`, and returns a status, a body and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            status, body, *headers = respond(self)
            self.send_response(status)
            for name, value in (headers[0] if headers else {}).items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body.encode())

        do_GET = do_POST

        def log_message(self, *_): ...

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.serve_forever = partial(
        server.serve_forever, poll_interval=0.01
    )  # or stopping takes half a second
    return serve_in_thread(server)


class TwilioCall:
    """The agent's end of a Twilio stream."""

    def __init__(self, socket):
        self.socket = socket
        self.connected, self.start = json.loads(socket.recv()), json.loads(socket.recv())
        self.parameters = self.start["start"]["customParameters"]
        self.received = []

    def send_event(self, event, **fields):
        self.socket.send(json.dumps({"event": event, "streamSid": self.start["streamSid"], **fields}))

    def send_audio(self, clip):
        self.send_event("media", media={"payload": b64encode(MULAW.encode(clip.to_pcm16())).decode()})

    def receive_message(self):
        self.received.append(json.loads(self.socket.recv()))
        return self.received[-1]

    def wait_for_turn(self):
        """Until the caller has spoken, and then been silent for 400 ms."""
        silent_frames = None
        while silent_frames != 20:
            if (message := self.receive_message())["event"] == "media":
                if set(b64decode(message["media"]["payload"])) != {0xFF}:
                    silent_frames = 0
                elif silent_frames is not None:
                    silent_frames += 1

    def reply_to_every_turn(self, clip):
        while True:
            self.wait_for_turn()
            self.send_audio(clip)
