"""Locates a Whisper model in CTranslate2's format, downloading and converting it on first use.

Transformers weights are converted to int8 here, because CTranslate2's own converter requires torch.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from rig.errors import BadInput, find_closest_match
from rig.llm.local_models import Weights, set_linear, set_norm
from rig.model_cache import (
    download_files,
    get_cache_directory,
    get_or_create_entry,
    translate_download_errors,
)


def convert_whisper(source: Path, weight_files: list[Path], target: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        weights = {
            name.removeprefix("model."): tensor.astype(np.float32, copy=False)
            for file in weight_files
            for name, tensor in load_file(file).items()
        }
        config = json.loads((source / "config.json").read_bytes())
        spec = _build_whisper_spec(config, weights)
        _add_tokens(spec, config, json.loads((source / "tokenizer.json").read_bytes()))
        spec.config.alignment_heads = _get_alignment_heads(source, config)
        spec.validate()
    except (KeyError, TypeError, ValueError, SafetensorError) as error:
        raise BadInput(
            f"{source} contains no Whisper model in float32 or float16 ({error!r}). "
            "Use another, or convert it with ct2-transformers-converter."
        ) from error
    spec.optimize(quantization="int8")
    spec.save(str(target))


def _build_whisper_spec(config: dict[str, Any], weights: Weights) -> Any:
    from ctranslate2.specs import WhisperSpec  # slow to import, and unused when the cache is warm

    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    set_linear(spec.encoder.conv1, weights, "encoder.conv1")
    set_linear(spec.encoder.conv2, weights, "encoder.conv2")
    spec.decoder.embeddings.weight = weights["decoder.embed_tokens.weight"]
    spec.decoder.projection.weight = weights.get("proj_out.weight", spec.decoder.embeddings.weight)
    for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.position_encodings.encodings = weights[f"{side}.embed_positions.weight"]
        set_norm(stack.layer_norm, weights, f"{side}.layer_norm")
        for index, layer in enumerate(stack.layer):
            prefix = f"{side}.layers.{index}"
            _set_attention(layer.self_attention, weights, f"{prefix}.self_attn", fused=("qkv",))
            if side == "decoder":
                _set_attention(layer.attention, weights, f"{prefix}.encoder_attn", fused=("q", "kv"))
            set_linear(layer.ffn.linear_0, weights, f"{prefix}.fc1")
            set_linear(layer.ffn.linear_1, weights, f"{prefix}.fc2")
            set_norm(layer.ffn.layer_norm, weights, f"{prefix}.final_layer_norm")
    return spec


def _set_attention(spec: Any, weights: Weights, name: str, fused: tuple[str, ...]) -> None:
    for linear, group in zip(spec.linear[:-1], fused, strict=True):
        set_linear(linear, weights, *(f"{name}.{part}_proj" for part in group))
    set_linear(spec.linear[-1], weights, f"{name}.out_proj")
    set_norm(spec.layer_norm, weights, f"{name}_layer_norm")


def _add_tokens(spec: Any, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)[: config["vocab_size"]]
    tokens += [f"<|{n * 0.02:.2f}|>" for n in range(config["vocab_size"] - len(tokens))]
    spec.register_vocabulary(tokens)
    spec.config.suppress_ids = config.get("suppress_tokens") or []
    spec.config.suppress_ids_begin = [ids["Ġ"], ids["<|endoftext|>"]]  # Ġ is a space
    spec.config.lang_ids = list(range(ids["<|startoftranscript|>"] + 1, ids["<|translate|>"]))


def _get_alignment_heads(source: Path, config: dict[str, Any]) -> Any:
    """Return the cross-attention heads for alignment. The default is all heads of the upper layers."""
    file = source / "generation_config.json"
    configured_heads = json.loads(file.read_bytes()).get("alignment_heads") if file.is_file() else None
    layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
    return configured_heads or [
        (layer, head) for layer in range(layers // 2, layers) for head in range(heads)
    ]


DEFAULT_WHISPER = "openai/whisper-base"
_WEIGHTS = ("model.safetensors", "model-*.safetensors")
_TRANSFORMERS_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    *_WEIGHTS,
]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate_whisper(model: str = DEFAULT_WHISPER) -> Path:
    """Return the model directory for a local directory, a hub repository or a faster-whisper size."""
    directory = Path(model).expanduser()
    if model and directory.is_dir():
        return _locate_local_model(directory.resolve())
    if not _HUB_NAME.fullmatch(model):
        raise BadInput(
            f"There is no directory {model!r}. Give a model directory or a name like {DEFAULT_WHISPER}."
        )
    fetch = _download_repository if "/" in model else _download_by_size
    return get_or_create_entry(_get_cache_entry(model), lambda target: fetch(model, target))


def is_on_disk(model: str) -> bool:
    return Path(model).expanduser().is_dir() or (get_cache_directory() / _get_cache_entry(model)).exists()


def _get_cache_entry(model: str) -> str:
    return f"whisper/{model.replace('/', '--')}"


def _locate_local_model(directory: Path) -> Path:
    _check_model_files(directory)
    if (directory / "model.bin").is_file():
        return directory
    file_versions = [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in _list_weight_files(directory)
    ]
    key = hashlib.sha256(repr(file_versions).encode()).hexdigest()[:16]
    return get_or_create_entry(
        f"whisper/local-{key}", lambda target: _convert_model_directory(directory, target)
    )


def _list_weight_files(directory: Path) -> list[Path]:
    return sorted(file for pattern in _WEIGHTS for file in directory.glob(pattern))


def _check_model_files(directory: Path) -> None:
    missing = [name for name in ("config.json", "tokenizer.json") if not (directory / name).is_file()]
    if not ((directory / "model.bin").is_file() or _list_weight_files(directory)):
        missing.append("model.bin or model.safetensors")
    if missing:
        raise BadInput(
            f"{directory} is not a complete Whisper model: it lacks {', '.join(missing)}. "
            f"Give a CTranslate2 or Transformers directory, or a name like {DEFAULT_WHISPER}."
        )


def _download_by_size(size: str, target: Path) -> None:
    import faster_whisper

    sizes = faster_whisper.available_models()
    if size not in sizes:
        raise BadInput(
            f"{size!r} is no directory and no Whisper size. Did you mean {find_closest_match(size, sizes)!r}?"
        )
    _download_converted(size, target)


def _download_converted(name: str, target: Path) -> None:
    import faster_whisper

    with translate_download_errors(f"the Whisper model {name}"):
        faster_whisper.download_model(name, output_dir=str(target))
    _check_model_files(target)


def _download_repository(repo: str, target: Path) -> None:
    # Offline, a snapshot download fails immediately, whereas a single file is retried for about 30 s.
    config_path = download_files(repo, ["config.json"]) / "config.json"
    config = json.loads(config_path.read_bytes()) if config_path.exists() else {}
    if "suppress_ids" in config:
        _download_converted(repo, target)
    elif config.get("model_type") == "whisper":
        _convert_model_directory(download_files(repo, _TRANSFORMERS_FILES), target)
    else:
        raise BadInput(f"{repo} is not a Whisper model. Use one like {DEFAULT_WHISPER}.")


def _convert_model_directory(source: Path, target: Path) -> None:
    _check_model_files(source)
    target.mkdir()
    convert_whisper(source, _list_weight_files(source), target)
    for name in ("tokenizer.json", "preprocessor_config.json"):
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)
