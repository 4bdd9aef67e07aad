"""The `[project]`, `[quality]` and `[report]` tables of `rig.toml`, and the field types of all tables."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    model_validator,
)

from rig.text.files import resolve_path

CASE_INSENSITIVE = BeforeValidator(lambda word: str(word).strip().lower())
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return resolve_path((info.context or {}).get("folder", ""), path).absolute()


ProjectPath = Annotated[Path, AfterValidator(_resolve_path)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


@cache
def _validate_time_zone(name: str) -> str:
    """Cached: listing the zones opens hundreds of files, and every console page reads the settings."""
    zones = {zone.lower(): zone for zone in available_timezones()}
    if (canonical_name := zones.get(name.strip().lower().replace(" ", "_"))) is None:
        raise ValueError('this is no time zone. Write it as in "Europe/Berlin" or "America/New_York"')
    return canonical_name


def _validate_fraction(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError("this is a share, from 0 to 1. Write 80% as 0.8")
    return value


def _validate_phrase(text: str) -> str:
    if not re.search(r"[^\W_]", text):
        raise ValueError("a phrase has no words. Remove it")
    return text


def _validate_mail_address(text: str) -> str:
    if not re.fullmatch(r'[^\s@,;<>"]+@[^\s@,;<>"]+', text.strip()):
        raise ValueError('this is not a mail address. Write each apart, as in ["ops@example.com"]')
    return text.strip()


Fraction = Annotated[float, Field(strict=True), AfterValidator(_validate_fraction)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
Phrases = Annotated[list[Annotated[str, AfterValidator(_validate_phrase)]], ONE_OR_MORE]
Documents = Annotated[list[ProjectPath], ONE_OR_MORE]
Addresses = Annotated[list[Annotated[str, AfterValidator(_validate_mail_address)]], ONE_OR_MORE]


class ProjectSettings(Section):
    timezone: Annotated[str, AfterValidator(_validate_time_zone)] = "UTC"
    """The time zone whose midnight starts each day, month and quarter."""

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)


class QualityLlm(Section):
    """A subset of a suite's `llm` settings."""

    provider: Annotated[Literal["openai", "anthropic"], CASE_INSENSITIVE] | None = None
    base_url: str | None = None
    model: str | None = None
    api_key: str | None = Field(None, repr=False)
    concurrency: Annotated[int, Field(ge=1, le=1000)] | None = None
    timeout_ms: Annotated[int, Field(ge=1, le=3_600_000)] | None = None
    retries: Annotated[int, Field(ge=0, le=20)] | None = None

    @model_validator(mode="after")
    def _validate_endpoint(self) -> Self:
        if not (self.provider or self.base_url):
            raise ValueError("this needs a `base_url` or a `provider`. Add one")
        return self


class AgentQuality(Section):
    documents: Documents = []
    """Replaces `quality.documents` for this agent."""


class QualitySettings(Section):
    documents: Documents = []
    """The files and directories that the agents answer from."""
    agents: dict[str, AgentQuality] = {}
    llm: QualityLlm | None = None
    """The model that judges the sample."""
    suite: ProjectPath | None = None
    """The suite whose judge is used if `llm` is not set."""
    sample: Fraction = 0.1
    """The fraction of calls that the model judges."""
    seed: Annotated[int, Field(strict=True)] = 0
    judge_limit: Annotated[int, Field(strict=True, ge=1)] = 500
    """The maximum number of calls judged in one assessment."""
    intents: dict[Name, Annotated[Phrases, Field(min_length=1)]] = {}
    """Maps each intent to the phrases with which a caller requests it."""
    topics: Annotated[list[Name], ONE_OR_MORE, Field(max_length=200)] = []
    """The topics that the model chooses from. Defaults to the intents, or else to a general list."""
    person_phrases: Phrases = []
    """Additional phrases with which a caller asks for a person."""
    read_limit: Annotated[int, Field(strict=True, ge=1)] = 1_000_000
    """The maximum number of calls read for one period."""

    @property
    def has_model(self) -> bool:
        return bool(self.llm or self.suite)


class ReportSettings(Section):
    target: Fraction | None = None
    """The target fraction of calls in which nobody asks for a person."""
    schedule: Annotated[list[Annotated[Literal["monthly", "quarterly"], CASE_INSENSITIVE]], ONE_OR_MORE] = []
    """The reports that `rig watch` generates at the end of each period."""
    to: Addresses = []
    """The recipients of the reports. With no address, reports are only stored."""
