"""Suite models for audio, network and text impairments, and the matrix that varies them across calls."""

from itertools import product
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetJsonSchemaHandler,
    ValidationInfo,
    create_model,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from rig.errors import suggest_name
from rig.suite.fields import NameOrPath, OneOrMany, Section, SpokenText, Text, resolve_suite_path

BACKGROUNDS = ("cafe", "street", "car", "office", "tv")
SOUNDS = ("cough", "door")

Preset = Literal["mobile-street", "speakerphone", "car-handsfree", "bad-wifi", "clean"]

# Each setting that enables an impairment, mapped to the settings that only parameterize it.
_CONDITIONS = {
    "text": ("meaning", "words"),
    "background": ("snr_db",),
    "gain_db": (),
    "clip_db": (),
    "reverb_ms": (),
    "telephone_band": (),
    "codec": (),
    "packet_loss": ("loss_burst",),
    "jitter_ms": (),
    "stall_rate": ("stall_ms",),
    "sound": ("sound_at_ms",),
    "echo_db": ("echo_delay_ms",),
    "pause_ms": (),
}


def _create_sound_validator(names: tuple[str, ...]) -> AfterValidator:
    def resolve_sound(text: str, info: ValidationInfo) -> str:
        if text in names:
            return str(text)
        path = resolve_suite_path(Path(text), info)
        if not path.suffix and not path.is_file():
            fix = suggest_name(text, [*names]).rstrip(".")
            raise ValueError(f"{text!r} is neither built in nor a file. {fix}")
        return str(path)

    return AfterValidator(resolve_sound)


def _parse_off(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("off", "none", "null") else value


_ALLOW_OFF = BeforeValidator(_parse_off)
_Fraction = Annotated[float, Field(ge=0, le=1)]
_ShortMs = Annotated[int, Field(ge=0, le=10_000)]


class NoiseWords(Section):
    """Vocabulary for text noise. In languages other than English, text noise uses only these lists."""

    fillers: OneOrMany[SpokenText] = []
    """Filler words that may be inserted at the start of a turn."""
    sound_alikes: dict[SpokenText, OneOrMany[SpokenText]] = {}
    """For each word, the similar-sounding words that may replace it."""
    negations: OneOrMany[SpokenText] = []
    """Negation words, which are dropped or swapped only if `meaning` is true."""


class Noise(Section):
    """Impairments, set on a suite, a scenario or a turn. For each setting, the innermost level wins."""

    preset: Preset | None = None
    """A named set of impairments. Settings given with the preset override it."""
    text: _Fraction = 0
    """The strength of distortion applied to the caller's text before it is spoken or sent, from 0 to 1."""
    meaning: bool = False
    """Let `text` drop and swap negations, numbers and the words that expectations depend on."""
    words: NoiseWords = NoiseWords()
    """Custom fillers, sound-alikes and negations, for a language other than English."""
    background: Annotated[Annotated[Text, _create_sound_validator(BACKGROUNDS)] | None, _ALLOW_OFF] = None
    """Background noise: `cafe`, `street`, `car`, `office`, `tv`, an audio file to loop, or `off`."""
    snr_db: Annotated[float, Field(ge=-30, le=80)] = 15
    """The signal-to-noise ratio of the caller's speech to `background`."""
    gain_db: Annotated[float, Field(ge=-60, le=40)] = 0
    """The gain applied to the whole microphone signal. A negative value attenuates it."""
    clip_db: Annotated[float, Field(ge=-60, le=0)] = 0
    """The clipping threshold, in dBFS."""
    reverb_ms: Annotated[int, Field(ge=0, le=3000)] = 0
    """The reverberation time (RT60)."""
    telephone_band: bool = False
    """Band-pass the audio to 300-3400 Hz."""
    codec: Annotated[Literal["pcmu", "pcma", "gsm", "opus"] | None, _ALLOW_OFF] = None
    """Encode and decode with this codec, in addition to the transport's. Opus runs at 6 kbit/s."""
    packet_loss: _Fraction = 0
    """The fraction of 20 ms packets that are lost, from 0 to 1."""
    loss_burst: Annotated[float, Field(ge=1, le=100)] = 2
    """The mean number of consecutive packets in a loss burst."""
    jitter_ms: Annotated[int, Field(ge=0, le=1000)] = 0
    """The maximum random delay of each packet."""
    stall_rate: _Fraction = 0
    """The mean number of delivery stalls per second, from 0 to 1."""
    stall_ms: _ShortMs = 400
    """The duration of a stall. The delayed packets then arrive in one burst."""
    sound: Annotated[Annotated[Text, _create_sound_validator(SOUNDS)] | None, _ALLOW_OFF] = None
    """A sound to play once in the turn: `cough`, `door`, an audio file, or `off`."""
    sound_at_ms: Annotated[int, Field(ge=-600_000, le=60_000)] | None = None
    """The start of `sound`, relative to the end of the turn's speech. A negative value overlaps the speech.
    By default it is drawn from the seed."""
    echo_db: Annotated[Annotated[float, Field(ge=-80, le=0)] | None, _ALLOW_OFF] = None
    """The gain at which the agent's audio is echoed back to it, such as -25, or `off`."""
    echo_delay_ms: Annotated[int, Field(ge=0, le=2000)] = 160
    """The delay of the echo."""
    pause_ms: _ShortMs = 0
    """The duration of a pause inserted in the middle of the caller's sentence."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return {"background": value} if value in BACKGROUNDS else {"preset": _parse_off(value) or "clean"}

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return {"anyOf": [handler(schema), {"enum": [*get_args(Preset), *BACKGROUNDS, "off", False]}]}

    def expand_preset(self) -> Noise:
        """Return a copy with `preset` replaced by its values. Explicit settings take precedence."""
        preset_values = _PRESETS[self.preset] if self.preset else {}
        return Noise.model_construct(**preset_values | self._get_explicit_settings())

    def merge_over(self, outer: Noise) -> Noise:
        """Expand the presets of both, and merge them. `self` takes precedence over `outer`."""
        return Noise.model_construct(
            **outer.expand_preset()._get_explicit_settings() | self.expand_preset()._get_explicit_settings()
        )

    def list_conditions(self) -> list[tuple[str, ...]]:
        """Return the field names of each enabled impairment: the enabling field, then its set parameters."""
        settings = self.expand_preset()._get_explicit_settings()
        return [
            (switch, *(name for name in parameters if name in settings))
            for switch, parameters in _CONDITIONS.items()
            if settings.get(switch, _OFF[switch]) != _OFF[switch]
        ]

    def _get_explicit_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set and name != "preset"}


_OFF = {switch: Noise.model_fields[switch].default for switch in _CONDITIONS}

_PRESETS: dict[Preset, dict[str, Any]] = {
    "mobile-street": {
        "background": "street",
        "snr_db": 12,
        "telephone_band": True,
        "codec": "gsm",
        "packet_loss": 0.03,
        "jitter_ms": 40,
    },
    "speakerphone": {"background": "office", "snr_db": 22, "gain_db": -6, "reverb_ms": 450, "echo_db": -25},
    "car-handsfree": {"background": "car", "snr_db": 8, "reverb_ms": 80, "codec": "gsm", "echo_db": -30},
    "bad-wifi": {"packet_loss": 0.06, "loss_burst": 3, "jitter_ms": 80, "stall_rate": 0.1},
    "clean": _OFF,
}


MAX_CELLS = 10_000


class _Axes(Section):
    voice: OneOrMany[NameOrPath] = []
    """The caller's voices."""
    speed: OneOrMany[Annotated[float, Field(ge=0.5, le=2)]] = []
    """The caller's speaking rates."""
    seed: OneOrMany[Annotated[int, Field(ge=0, lt=2**63)]] = []
    """Random seeds."""
    noise: OneOrMany[Noise] = []
    """Noise settings or presets. Each individual noise setting, such as `snr_db`, can also be an axis."""

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if empty := [name for name in sorted(self.model_fields_set) if not getattr(self, name)]:
            raise ValueError(f"{empty[0]} has no values. List some, or remove it")
        if (cell_count := prod(len(values) for _, values in self if values)) > MAX_CELLS:
            raise ValueError(
                f"this has {cell_count:,} cells, and the limit is {MAX_CELLS:,}. List fewer values"
            )
        return self

    def list_cells(self) -> list[dict[str, Any]]:
        """Return the Cartesian product of the axes: one empty cell if there are none."""
        axes = {name: values for name, values in self if values}
        return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


if TYPE_CHECKING:
    Matrix = _Axes
else:
    Matrix = create_model(
        "Matrix",
        __base__=_Axes,
        __module__=__name__,
        **{
            name: (OneOrMany[field.rebuild_annotation()], [])
            for name, field in Noise.model_fields.items()
            if name not in ("preset", "words")
        },
    )


def get_cell_noise(cell: dict[str, Any]) -> Noise:
    individual_settings = Noise.model_construct(
        **{name: value for name, value in cell.items() if name in Noise.model_fields}
    )
    return individual_settings.merge_over(cell.get("noise", Noise()))


def serialize_cell(cell: dict[str, Any]) -> dict[str, Any]:
    """Return `cell` as JSON data, for the call record."""
    return {
        name: value.model_dump(mode="json", exclude_unset=True) if isinstance(value, Noise) else value
        for name, value in cell.items()
    }
