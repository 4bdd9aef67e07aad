"""Twilio's Recording resource. It has no transcript, and supplies the id and date of a recording file."""

from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from rig.production.formats.base import JsonFormat, VendorModel, has_keys
from rig.production.transcript import Transcript


class _Resource(VendorModel):
    sid: str
    start_time: str = ""


def matches_format(data: Any) -> bool:
    return has_keys(data, "sid", "call_sid", "channels")


def parse_call(data: dict[str, Any]) -> Transcript:
    resource = _Resource.model_validate(data)
    transcript = Transcript("twilio", resource.sid, logs_tools=False, requires_recording=True)
    with suppress(ValueError):
        transcript.started_at = parsedate_to_datetime(resource.start_time).astimezone()
    return transcript


FORMATS = (JsonFormat(matches_format, parse_call),)
