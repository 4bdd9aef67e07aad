"""Parses language tags, selects a piper voice for a language, and downloads it on first use."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from rig.errors import BadInput, find_closest_match
from rig.model_cache import download_file, get_or_create_entry

_TAG = re.compile(r"([a-z]{2,3})(?:[-_][a-z]{4})?(?:[-_]([a-z]{2}|\d{3}))?", re.IGNORECASE)
_MODEL_CODES = {"nb": "no", "jv": "jw", "fil": "tl"}


class LanguageTag(NamedTuple):
    code: str
    region: str | None


def parse_language(tag: str) -> LanguageTag:
    if not (parts := _TAG.fullmatch(tag)):
        raise BadInput(f"{tag!r} is not a language tag. Write one such as en, en-GB, de or pt-BR.")
    code, region = parts[1].lower(), parts[2]
    return LanguageTag(_MODEL_CODES.get(code, code), region and region.upper())


# A language's first voice is its default; the others are the defaults of their regions.
DEFAULT_VOICES = (
    "en_US-bryce-medium",
    "en_GB-cori-high",
    "af_ZA-google-medium",
    "ar_JO-kareem-medium",
    "bg_BG-dimitar-medium",
    "bn_BD-google-medium",
    "ca_ES-upc_ona-medium",
    "cs_CZ-jirka-medium",
    "cy_GB-gwryw_gogleddol-medium",
    "da_DK-talesyntese-medium",
    "de_DE-thorsten-medium",
    "el_GR-rapunzelina-medium",
    "es_ES-davefx-medium",
    "es_AR-daniela-high",
    "es_MX-ald-medium",
    "et_EE-news-medium",
    "eu_ES-antton-medium",
    "fa_IR-amir-medium",
    "fi_FI-harri-medium",
    "fr_FR-siwis-medium",
    "gu_IN-google-medium",
    "he_IL-saspeech-medium",
    "hi_IN-pratham-medium",
    "hu_HU-anna-medium",
    "hy_AM-gor-medium",
    "id_ID-news_tts-medium",
    "is_IS-bui-medium",
    "it_IT-paola-medium",
    "ja_JP-hi_fi_captain-medium",
    "ka_GE-natia-medium",
    "kk_KZ-issai-high",
    "kn_IN-google-medium",
    "ko_KR-kss-medium",
    "lb_LU-marylux-medium",
    "lt_LT-ingute-medium",
    "lv_LV-aivars-medium",
    "ml_IN-meera-medium",
    "mr_IN-google-medium",
    "ne_NP-chitwan-medium",
    "nl_NL-pim-medium",
    "nl_BE-nathalie-medium",
    "no_NO-talesyntese-medium",
    "pl_PL-gosia-medium",
    "pt_BR-faber-medium",
    "pt_PT-tugão-medium",
    "ro_RO-mihai-medium",
    "ru_RU-denis-medium",
    "si_LK-google-medium",
    "sk_SK-lili-medium",
    "sl_SI-artur-medium",
    "sq_AL-edon-medium",
    "sr_RS-serbski_institut-medium",
    "sv_SE-nst-medium",
    "sw_CD-lanfrica-medium",
    "ta_IN-google-medium",
    "te_IN-maya-medium",
    "th_TH-tsync2-medium",
    "tr_TR-dfki-medium",
    "uk_UA-mykyta-high",
    "ur_PK-fasih-medium",
    "uz_UZ-cv30fd02-medium",
    "vi_VN-vais1000-medium",
    "zh_CN-huayan-medium",
)
SHORT_NAMES = {
    "bryce": "en_US-bryce-medium",
    "cori": "en_GB-cori-high",
    "john": "en_US-john-medium",
    "kristin": "en_US-kristin-medium",
    "ljspeech": "en_US-ljspeech-medium",
    "norman": "en_US-norman-medium",  # babbles when given a single word
}
PIPER_NAME = re.compile(
    r"(?P<locale>[a-z]{2,3}_[A-Z]{2})-(?P<speaker>\w+)-(?P<quality>x_low|low|medium|high)"
)


def choose_voice(language: str, name: str | None) -> str:
    """Return the full piper name, or the absolute file path, of a voice that speaks `language`."""
    requested = parse_language(language)
    if name is None:
        return _get_default_voice(requested)
    if name.endswith(".onnx"):
        path = Path(name).expanduser().resolve()
        voice, voice_language = str(path), _read_voice_language(path)
    else:
        voice = SHORT_NAMES.get(name.lower(), name)
        if not PIPER_NAME.fullmatch(voice):
            known = [
                candidate
                for candidate in (*SHORT_NAMES.values(), *DEFAULT_VOICES)
                if _parse_voice_language(candidate).code == requested.code
            ]
            known += [short for short, full in SHORT_NAMES.items() if full in known]
            suggestion = find_closest_match(name, known or DEFAULT_VOICES)
            raise BadInput(
                f"{name!r} is not a voice. Did you mean {suggestion!r}? "
                "A voice is a piper name (language_REGION-speaker-quality) or the path of a .onnx file."
            )
        voice_language = _parse_voice_language(voice).code
    if voice_language != requested.code:
        raise BadInput(
            f"The voice {name!r} speaks {voice_language!r}, but the language is {language!r}. "
            f"Use a voice such as {_get_default_voice(requested)!r}, or change the language."
        )
    return voice


def _parse_voice_language(voice: str) -> LanguageTag:
    return parse_language(voice.partition("-")[0])


def _get_default_voice(requested: LanguageTag) -> str:
    voices = [voice for voice in DEFAULT_VOICES if _parse_voice_language(voice).code == requested.code]
    if not voices:
        codes = sorted({_parse_voice_language(voice).code for voice in DEFAULT_VOICES})
        raise BadInput(
            f"There is no voice for the language {requested.code!r}. "
            f"Did you mean {find_closest_match(requested.code, codes)!r}? "
            f"Give the path of a piper .onnx voice, or use one of: {', '.join(codes)}."
        )
    return next((voice for voice in voices if _parse_voice_language(voice) == requested), voices[0])


def _read_voice_language(model: Path) -> str:
    if not model.is_file():
        raise BadInput(f"There is no voice file {model}. Give a piper name or the path of a .onnx file.")
    try:
        config = json.loads(Path(f"{model}.json").read_bytes())
        # User-trained voices specify only their phonemizer's language.
        tag = config.get("language", {}).get("code") or config["espeak"]["voice"]
        return parse_language(re.split("[-_]", tag)[0].replace("cmn", "zh")).code
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise BadInput(
            f"Could not read the voice's language from {model}.json ({error!r}). "
            "Keep the .onnx.json file that came with the voice beside it."
        ) from error


VOICES_REPO = "rhasspy/piper-voices"


def locate_voice(voice: str) -> Path:
    """Return the .onnx file for a piper name or a path. Its configuration is the adjacent .onnx.json."""
    if voice.endswith(".onnx"):
        for file in (voice, f"{voice}.json"):
            if not Path(file).is_file():
                raise BadInput(f"There is no file {file}. A piper voice is a .onnx file and its .onnx.json.")
        return Path(voice)
    return (
        get_or_create_entry(f"voices/{Path(voice).name}", lambda directory: _download_voice(voice, directory))
        / f"{voice}.onnx"
    )


def _download_voice(voice: str, directory: Path) -> None:
    catalogue = json.loads(download_file(VOICES_REPO, "voices.json").read_bytes())
    if voice not in catalogue:
        same_language = [name for name in catalogue if name.partition("_")[0] == voice.partition("_")[0]]
        suggestion = find_closest_match(voice, same_language or catalogue)
        raise BadInput(f"There is no piper voice {voice!r}. Did you mean {suggestion!r}?")
    directory.mkdir()
    for file in catalogue[voice]["files"]:
        if file.endswith((".onnx", ".onnx.json")):
            shutil.copyfile(download_file(VOICES_REPO, file), directory / Path(file).name)
