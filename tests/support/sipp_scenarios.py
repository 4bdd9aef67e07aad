"""Builders for the XML steps of SIPp scenarios."""

SDP = """Content-Type: application/sdp
Content-Length: [len]

v=0
o=- 1 {version} IN IP4 [local_ip]
s=-
c=IN IP4 [media_ip]
t=0 0
m=audio [rtpstream_audio_port] RTP/AVP 0
a=rtpmap:0 PCMU/8000
a={direction}"""
NO_BODY = "Content-Length: 0"
_CONTACT = "Contact: <sip:agent@[local_ip]:[local_port];transport=[transport]>"


def build_sdp(direction="sendrecv", version=1):
    return SDP.format(direction=direction, version=version)


def send_message(text, *, repeats=False):
    retrans = ' retrans="500"' if repeats else ""
    return f"<send{retrans}><![CDATA[\n{text}\n\n]]></send>"


def send_response(status, rest=NO_BODY, *, tag="", repeats=False):
    copied = f"[last_Via:]\n[last_From:]\n[last_To:]{tag}\n[last_Call-ID:]\n[last_CSeq:]\n{_CONTACT}"
    return send_message(f"SIP/2.0 {status}\n{copied}\n{rest}", repeats=repeats)


def send_tagged_response(status, rest=NO_BODY, *, repeats=False):
    return send_response(status, rest, tag=";tag=agent", repeats=repeats)


def send_request(method, cseq, rest=NO_BODY, *, uri="[next_url]", to="To:[$caller]"):
    return send_message(
        f"{method} {uri} SIP/2.0\nVia: SIP/2.0/[transport] [local_ip]:[local_port];branch=[branch]\n"
        f"From: <sip:agent@[local_ip]>;tag=agent\n{to}\nCall-ID: [call_id]\nCSeq: {cseq} {method}\n"
        f"Max-Forwards: 70\n{_CONTACT}\n{rest}",
        repeats=method != "ACK",
    )


def expect_message(method_or_status, checks=""):
    kind = "response" if isinstance(method_or_status, int) else "request"
    return f'<recv {kind}="{method_or_status}" rrs="true"><action>{checks}</action></recv>'


def require_pattern(pattern):
    found = f'<ereg regexp="{pattern}" search_in="msg" check_it="true" assign_to="found"/>'
    return f'{found}<log message="[$found]"/>'


def expect_invite(checks=""):
    caller = '<ereg regexp=".*" search_in="hdr" header="From:" assign_to="caller"/><log message="[$caller]"/>'
    return expect_message("INVITE", caller + checks)


def answer_call(headers=""):
    return send_tagged_response("200 OK", headers + build_sdp(), repeats=True) + expect_message("ACK")


def play_audio(path):
    return f'<nop><action><exec rtp_stream="{path},1,0"/></action></nop>'


def pause_scenario(ms):
    return f'<pause milliseconds="{ms}"/>'


def send_bye(cseq=9, **ends):
    return send_request("BYE", cseq, **ends) + expect_message(200)


def expect_bye():
    return expect_message("BYE") + send_response("200 OK")
