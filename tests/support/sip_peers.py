"""baresip, SIPp and Kamailio as remote peers, on loopback, with no STUN, DNS or multicast."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from random import SystemRandom
from threading import Thread

import numpy as np
import psutil
import soundfile
import trustme

from rig.audio.codecs import MULAW
from rig.speech.tts import synthesize
from tests.support.programs import require_program

HOST = "127.0.0.1"
USER, PASSWORD = "tester", "correct-horse-battery"
RATE = 8000
VOICE = "en_US-kristin-medium"
"""The demo agent's voice."""
SPEECH = {
    "greeting": "Welcome to Burger Line. What can I get you?",
    "menu": "We have cheeseburgers and chicken sandwiches and fries and shakes and a good many other things.",
    "order": "That is one order of onion rings.",
    "goodbye": "Thanks for calling. Goodbye.",
    "42#": "You entered four, two.",
}

# Below the ephemeral port range, since each program needs consecutive ports.
_blocks = count(SystemRandom().randrange(10_000, 30_000, 10), 10)


def find_free_port_block():
    """Return the first of ten consecutive free ports."""
    for first in _blocks:
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + 10):
                for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
                    stack.enter_context(socket.socket(type=kind)).bind((HOST, port))
            return first
    raise AssertionError


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def run_program(directory, command, port, **variables):
    directory.mkdir(exist_ok=True)
    log = directory / "output.log"
    command = [require_program(command[0]), *map(str, command[1:])]
    settings = {"cwd": directory, "env": os.environ | variables, "stdin": subprocess.DEVNULL}
    with (
        log.open("w") as output,
        psutil.Popen(command, stdout=output, stderr=output, **settings) as process,
    ):

        def is_ready():
            assert process.poll() is None, log.read_text()
            return any(connection.laddr.port == port for connection in process.net_connections())

        try:
            wait_until(is_ready)
            yield process
        finally:
            with suppress(psutil.Error):
                for child in (process, *process.children(recursive=True)):
                    child.kill()


def synthesize_speech(name):
    clip = synthesize(SPEECH[name], VOICE).resample(RATE)
    return clip.samples * np.float32(0.5)


def write_sounds(directory):
    """baresip hangs up when a file ends, so every file except the goodbye is padded with 60 s of silence."""
    directory.mkdir(exist_ok=True)
    for name in (*SPEECH, "silence"):
        speech = synthesize_speech(name) if name in SPEECH else np.zeros(0)
        rest_s = 0.7 if name == "goodbye" else 60
        soundfile.write(
            directory / f"{name}.wav", np.pad(speech, (RATE // 4, int(rest_s * RATE))), RATE, "PCM_16"
        )
    return directory


class Baresip:
    """A baresip process that takes one call, controlled through its TCP control port."""

    def __init__(self, process, directory, port, sounds):
        self.process, self.directory, self.port, self.sounds = process, directory, port, sounds
        self.url = f"sip:agent@{HOST}:{port}"
        self.events = []
        self._control = socket.create_connection((HOST, port + 2))
        Thread(target=self._read_events, daemon=True).start()

    def send_command(self, name, parameters=""):
        message = json.dumps({"command": name, "params": parameters}).encode()
        self._control.sendall(b"%d:%s," % (len(message), message))

    def has_event(self, event_type):
        return any(event.get("type") == event_type for event in self.events)

    @property
    def dtmf_digits(self):
        return "".join(event["param"] for event in self.events if event.get("type") == "CALL_DTMF_START")

    def read_received_audio(self):
        """Return the audio that baresip has decoded so far."""
        dump = next(self.directory.glob("dump-*-dec.wav"), None)
        data = dump.read_bytes()[44:] if dump else b""
        return np.frombuffer(data[: len(data) // 2 * 2], "<i2") / 32768

    def run_conversation(self):
        """Stop speaking on barge-in, answer each turn with the next reply, and read back DTMF digits."""
        replies, is_listening, has_read_back = iter(("menu", "order", "goodbye")), False, False
        with suppress(OSError):
            while not self.has_event("CALL_CLOSED") and self._control.fileno() >= 0:
                time.sleep(0.05)
                if is_listening != (
                    is_speech := np.abs(self.read_received_audio()[-RATE * 6 // 10 :]).max(initial=0) > 0.05
                ):
                    is_listening = is_speech
                    self._play_sound("silence" if is_listening else next(replies, "silence"))
                if self.dtmf_digits in SPEECH and not has_read_back:
                    has_read_back = True
                    self._play_sound(self.dtmf_digits)

    def _play_sound(self, name):
        self.send_command("ausrc", f"aufile,{self.sounds / name}.wav")

    def _read_events(self):
        with self._control, self._control.makefile("rb") as stream, suppress(OSError, ValueError):
            while length := b"".join(iter(lambda: stream.read(1).strip(b":"), b"")):
                self.events.append(json.loads(stream.read(int(length) + 1)[:-1]))


@cache
def _build_loopback_shim(directory):
    library = directory / "loopback_only.so"
    subprocess.run(
        [
            require_program("cc"),
            "-shared",
            "-fPIC",
            "-o",
            library,
            Path(__file__).with_name("loopback_only.c"),
        ],
        check=True,
    )
    return str(library)


@contextmanager
def run_baresip(directory, sounds, codecs="PCMU", *, converses=False):
    port = find_free_port_block()
    directory.mkdir()
    settings = {
        "module_path": "/usr/lib/baresip/modules",
        "net_interface": HOST,
        "dns_server": f"{HOST}:{port + 3}",  # an unused port, so that the system's resolver is never used
        "sip_listen": f"{HOST}:{port}",
        "ctrl_tcp_listen": f"{HOST}:{port + 2}",
        "rtp_ports": f"{port + 4}-{port + 9}",
        "audio_source": f"aufile,{sounds / 'greeting.wav'}",
        "ausrc_srate": RATE,
        "ausrc_channels": 1,
        "audio_player": "aubridge,nowhere",
        "audio_alert": "aubridge,nobody",
        "snd_path": directory,
    }
    lines = [f"{name} {value}" for name, value in settings.items()]
    lines += [f"module {name}.so" for name in ("g711", "opus", "gsm", "aufile", "aubridge", "sndfile")]
    lines += [f"module_app {name}.so" for name in ("account", "menu", "ctrl_tcp")]
    (directory / "config").write_text("\n".join([*lines, ""]))
    (directory / "accounts").write_text(
        f"<sip:agent@{HOST}>;regint=0;answermode=auto;audio_codecs={codecs}\n"
    )
    command = ["baresip", "-4", "-f", directory]
    with run_program(directory, command, port + 2, LD_PRELOAD=_build_loopback_shim(sounds)) as process:
        phone = Baresip(process, directory, port, sounds)
        if converses:
            Thread(target=phone.run_conversation, daemon=True).start()
        yield phone


def write_recording(path, timeline):
    """Write SIPp's audio. `timeline` has tuples of a `SPEECH` key, a duration limit and a pause, in s."""
    segments = [
        np.pad(synthesize_speech(name)[: duration_s and int(duration_s * RATE)], (0, int(pause_s * RATE)))
        for name, duration_s, pause_s in timeline
    ]
    samples = np.concatenate([np.zeros(RATE // 2), *segments])
    path.write_bytes(MULAW.encode((samples * 32767).astype("<i2").tobytes()))
    return len(samples) * 1000 // RATE


def build_sipp_command(directory, scenario, port, *arguments):
    """The command handles one call, and exits with 0 if the call matched `scenario`."""
    directory.mkdir(exist_ok=True)
    (directory / "scenario.xml").write_text(
        f'<?xml version="1.0"?>\n<scenario name="test">{scenario}</scenario>'
    )
    address_options = ["-i", HOST, "-mi", HOST, "-ci", HOST, "-bind_local", "-p", port, "-cp", port + 1]
    address_options += ["-mp", port + 2]
    return list(
        map(
            str,
            [
                require_program("sipp"),
                "-sf",
                directory / "scenario.xml",
                "-m",
                1,
                "-nostdin",
                *address_options,
                *arguments,
            ],
        )
    )


@contextmanager
def run_sipp(directory, scenario, *arguments):
    port = find_free_port_block()
    with run_program(
        directory, build_sipp_command(directory, scenario, port, "-trace_err", *arguments), port
    ) as process:
        yield f"sip:agent@{HOST}:{port}", process


_KAMAILIO = """
children=1
tcp_children=1
dns=no
rev_dns=no
use_dns_cache=no
auto_aliases=no
enable_tls=yes
log_stderror=yes
listen=udp:{host}:{port}
listen=tcp:{host}:{port}
listen=tls:{host}:{tls_port}
{modules}
modparam("tls", "certificate", "{folder}/server.pem")
modparam("tls", "private_key", "{folder}/server.pem")
modparam("tls", "tls_method", "TLSv1.2+")
modparam("auth", "algorithm", "SHA-256")
request_route {{
    if (is_method("CANCEL")) {{ if (t_check_trans()) t_relay(); exit; }}
    if (has_totag()) {{
        if (loose_route() || (is_method("ACK") && t_check_trans())) t_relay();
        exit;
    }}
    if (t_precheck_trans()) {{ t_check_trans(); exit; }}
    if ($au != "{user}" || !pv_proxy_authenticate("rig.test", "{password}", "0")) {{
        proxy_challenge("rig.test", "1");
        exit;
    }}
    consume_credentials();
    remove_hf("Route");
    if (!($rU =~ "^[0-9]+$")) {{ sl_send_reply("404", "Not Found"); exit; }}
    record_route();
    $ru = "sip:agent@{host}:" + $rU;
    t_relay();
}}
"""


@contextmanager
def run_kamailio(directory):
    """An authenticating proxy that routes user N to port N. TLS is on the next port, with ca.pem."""
    port, authority = find_free_port_block(), trustme.CA()
    directory.mkdir()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    names = ("tls", "tm", "tmx", "sl", "rr", "pv", "textops", "siputils", "auth")
    modules = "\n".join(f'loadmodule "{name}.so"' for name in names)
    settings = {"host": HOST, "port": port, "tls_port": port + 1, "user": USER, "password": PASSWORD}
    (directory / "kamailio.cfg").write_text(_KAMAILIO.format(folder=directory, modules=modules, **settings))
    with run_program(
        directory, ["kamailio", "-DD", "-E", "-f", directory / "kamailio.cfg", "-Y", directory], port + 1
    ):
        yield port
