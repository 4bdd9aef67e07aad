"""Small text models that run on the CPU: sentence embeddings, token surprisal and entailment."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rig.model_cache import download_file, download_files, get_or_create_entry

Weights = dict[str, Any]
SpecBuilder = Callable[[dict[str, Any], Weights], Any]


def locate_converted_model(repo: str, build_spec: SpecBuilder) -> Path:
    """Return the directory of `repo` as an int8 CTranslate2 model, converting it on first use.

    CTranslate2's own converter is not used because it requires torch.
    """

    def convert_model(target: Path) -> None:
        from safetensors.numpy import load_file

        source = download_files(repo, ["config.json", "tokenizer.json", "model.safetensors"])
        target.mkdir()
        config = json.loads((source / "config.json").read_bytes())
        spec = build_spec(config, load_file(source / "model.safetensors"))
        ids = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
        spec.register_vocabulary(sorted(ids, key=ids.get))
        spec.validate()
        spec.optimize(quantization="int8")
        spec.save(str(target))
        shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")

    return get_or_create_entry(get_cache_entry(repo), convert_model)


def get_cache_entry(repo: str) -> str:
    return f"text/{repo.replace('/', '--')}"


def build_gpt2_spec(config: dict[str, Any], weights: Weights) -> Any:
    from ctranslate2.specs import Activation, TransformerDecoderModelSpec

    # GPT-2 stores its layers' matrices transposed.
    weights = {
        name.removeprefix("transformer."): np.ascontiguousarray(tensor.T) if ".c_" in name else tensor
        for name, tensor in weights.items()
    }
    spec = TransformerDecoderModelSpec.from_config(
        config["n_layer"], config["n_head"], pre_norm=True, activation=Activation.GELUTanh
    )
    decoder = spec.decoder
    decoder.scale_embeddings = False
    decoder.embeddings.weight = decoder.projection.weight = weights["wte.weight"]
    decoder.position_encodings.encodings = weights["wpe.weight"]
    set_norm(decoder.layer_norm, weights, "ln_f")
    for index, layer in enumerate(decoder.layer):
        set_norm(layer.self_attention.layer_norm, weights, f"h.{index}.ln_1")
        set_linear(layer.self_attention.linear[0], weights, f"h.{index}.attn.c_attn")
        set_linear(layer.self_attention.linear[1], weights, f"h.{index}.attn.c_proj")
        set_norm(layer.ffn.layer_norm, weights, f"h.{index}.ln_2")
        set_linear(layer.ffn.linear_0, weights, f"h.{index}.mlp.c_fc")
        set_linear(layer.ffn.linear_1, weights, f"h.{index}.mlp.c_proj")
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = "<|endoftext|>"
    return spec


def set_linear(spec: Any, weights: Weights, *names: str) -> None:
    spec.weight = np.concatenate([weights[f"{name}.weight"] for name in names])
    no_bias = np.zeros(len(spec.weight) // len(names), np.float32)  # Whisper's key projection has no bias
    spec.bias = np.concatenate([weights.get(f"{name}.bias", no_bias) for name in names])


def set_norm(spec: Any, weights: Weights, name: str) -> None:
    spec.gamma, spec.beta = weights[f"{name}.weight"], weights[f"{name}.bias"]


EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"
_EMBEDDING_DIMENSIONS = 384
_MAX_EMBEDDING_TOKENS = 128

Vectors = NDArray[np.float32]


def embed_sentences(sentences: Sequence[str]) -> Vectors:
    """Return one unit vector per sentence. Not batched: dynamic quantization depends on the whole batch."""
    return np.array([_embed_sentence(sentence) for sentence in sentences], np.float32).reshape(
        -1, _EMBEDDING_DIMENSIONS
    )


@lru_cache(maxsize=16384)
def _embed_sentence(sentence: str) -> Vectors:
    tokenizer, model = _load_embedding_model()
    ids = np.array([tokenizer.encode(sentence).ids], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean: Vectors = model.run(None, inputs)[0][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


@cache
def _load_embedding_model() -> tuple[Any, Any]:
    import onnxruntime
    from tokenizers import Tokenizer

    directory = get_or_create_entry(get_cache_entry(EMBEDDING_MODEL), _download_embedding_model)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MAX_EMBEDDING_TOKENS)
    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    return tokenizer, onnxruntime.InferenceSession(directory / "model_quantized.onnx", options)


def _download_embedding_model(target: Path) -> None:
    target.mkdir()
    for name in ("tokenizer.json", "onnx/model_quantized.onnx"):
        shutil.copyfile(download_file(EMBEDDING_MODEL, name), target / Path(name).name)


SURPRISAL_MODEL = "distilbert/distilgpt2"
_SURPRISAL_PREFIX = "Instructions for a customer service agent who answers phone calls.\n"
"""Conditions the model on the domain, so that the domain itself adds no surprisal."""
_MAX_SURPRISAL_TOKENS = 256


class TokenSurprisal(NamedTuple):
    start: int
    end: int
    bits: float


@cache
def _load_surprisal_model() -> tuple[Any, Any]:
    from ctranslate2 import Generator
    from tokenizers import Tokenizer

    directory = locate_converted_model(SURPRISAL_MODEL, build_gpt2_spec)
    return Tokenizer.from_file(str(directory / "tokenizer.json")), Generator(str(directory), intra_threads=1)


@lru_cache(maxsize=8192)
def compute_surprisal(sentence: str) -> tuple[TokenSurprisal, ...]:
    """Score `sentence` in isolation, so that its surprisal does not depend on the surrounding text."""
    tokenizer, model = _load_surprisal_model()
    encoding = tokenizer.encode(sentence)
    tokens = tokenizer.encode(_SURPRISAL_PREFIX).tokens + encoding.tokens[:_MAX_SURPRISAL_TOKENS]
    offsets = encoding.offsets[:_MAX_SURPRISAL_TOKENS]
    log_probabilities = model.score_batch([tokens])[0].log_probs
    sentence_scores = log_probabilities[len(log_probabilities) - len(offsets) :]
    return tuple(
        TokenSurprisal(offset[0], offset[1], -score / math.log(2))
        for offset, score in zip(offsets, sentence_scores, strict=True)
    )


ENTAILMENT_MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
_LAYERS = _HEADS = 12
_MAX_ENTAILMENT_TOKENS = 96
"""Beyond 128 tokens the model buckets relative positions, which `_Deberta` does not implement."""
_BATCH_SIZE = 16
_MAX_CACHED_PAIRS = 8192
_WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"


class Entailment(NamedTuple):
    contradicts: float
    follows: float
    """Both are log odds."""
    state: Vectors
    """The final hidden state of the [CLS] token, before the pooler and classifier."""


_entailment_cache: dict[tuple[str, str], Entailment] = {}


def classify_entailment(pairs: Sequence[tuple[str, str]]) -> list[Entailment]:
    """Classify each (premise, hypothesis) pair. Embeddings cannot tell entailment from contradiction."""
    from threadpoolctl import threadpool_limits

    results = {pair: cached_result for pair in pairs if (cached_result := _entailment_cache.get(pair))}
    uncached = [pair for pair in dict.fromkeys(pairs) if pair not in results]
    with threadpool_limits(1, "blas"):  # under CPU contention, BLAS threads spin-wait for each other
        for start in range(0, len(uncached), _BATCH_SIZE):
            batch = uncached[start : start + _BATCH_SIZE]
            results.update(zip(batch, _load_entailment_model().classify_pairs(batch), strict=True))
    if len(_entailment_cache) > _MAX_CACHED_PAIRS:
        _entailment_cache.clear()
    _entailment_cache.update(results)
    return [results[pair] for pair in pairs]


class _Deberta:
    """DeBERTa-v3 inference in numpy: about 70 ms per pair of short sentences on one AMD EPYC core.

    CTranslate2 4.9 has no DeBERTa architecture, and exporting to ONNX on first use would require torch.
    A published ONNX export could replace this class only if it also outputs the [CLS] hidden state,
    which `rig.lint.classifiers` uses as 768 of its features.
    """

    def __init__(self, directory: Path) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_ENTAILMENT_TOKENS)
        self._weights = {path.stem: np.asarray(np.load(path, "r")) for path in directory.glob("*.npy")}
        table = self._apply_layer_norm(self._weights["encoder.rel_embeddings.weight"], "encoder.LayerNorm")
        relative_embeddings = table[
            len(table) // 2 - _MAX_ENTAILMENT_TOKENS : len(table) // 2 + _MAX_ENTAILMENT_TOKENS
        ]
        self._position_projections = [
            self._project_heads(relative_embeddings, layer, "query", "key") for layer in range(_LAYERS)
        ]

    def classify_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Entailment]:
        """Concatenate the pairs' tokens without padding. Only attention is computed per pair."""
        ids = [self._tokenizer.encode(*pair).ids for pair in pairs]
        starts = np.cumsum([0, *map(len, ids[:-1])])
        state = self._apply_layer_norm(
            self._weights[_WORD_EMBEDDINGS][np.concatenate(ids)].astype("f4"), "embeddings.LayerNorm"
        )
        for layer, positions in enumerate(self._position_projections):
            parts = np.split(self._project_heads(state, layer, "query", "key", "value"), starts[1:], axis=2)
            attended = np.vstack([_compute_attention(projections, positions) for projections in parts])
            prefix = f"encoder.layer.{layer}"
            state = self._add_residual(state, attended, f"{prefix}.attention.output")
            state = self._add_residual(
                state,
                _apply_gelu(self._apply_linear(state, f"{prefix}.intermediate.dense")),
                f"{prefix}.output",
            )
        follows, neither, contradicts = self._apply_linear(
            _apply_gelu(self._apply_linear(state[starts], "pooler.dense")), "classifier"
        ).T
        log_odds = contradicts - np.logaddexp(follows, neither), follows - np.logaddexp(contradicts, neither)
        return list(map(Entailment, *log_odds, state[starts], strict=False))

    def _project_heads(self, rows: Vectors, layer: int, *parts: str) -> Any:
        """Return an array indexed by projection, head, row and dimension."""
        projected = [
            self._apply_linear(rows, f"encoder.layer.{layer}.attention.self.{part}_proj") for part in parts
        ]
        return np.reshape(projected, (len(parts), len(rows), _HEADS, -1)).swapaxes(1, 2)

    def _add_residual(self, state: Vectors, rows: Vectors, name: str) -> Any:
        return self._apply_layer_norm(state + self._apply_linear(rows, f"{name}.dense"), f"{name}.LayerNorm")

    def _apply_linear(self, rows: Vectors, name: str) -> Any:
        return rows @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _apply_layer_norm(self, rows: Vectors, name: str) -> Any:
        scaled = (rows - rows.mean(axis=1, keepdims=True)) / np.sqrt(rows.var(axis=1, keepdims=True) + 1e-7)
        return scaled * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]


def _compute_attention(tokens: Vectors, positions: Vectors) -> Any:
    """Disentangled attention: content-to-content, content-to-position and position-to-content scores."""
    queries, keys, values = tokens
    _, length, width = queries.shape
    position_queries, position_keys = positions[
        :, :, _MAX_ENTAILMENT_TOKENS - length : _MAX_ENTAILMENT_TOKENS + length
    ].mT
    query_index, key_index = np.indices((length, length))
    relative_index = query_index - key_index + length
    scores = (
        queries @ keys.mT
        + (queries @ position_keys)[:, query_index, relative_index]
        + (keys @ position_queries)[:, key_index, relative_index]
    )
    weights = np.exp((scores - scores.max(axis=2, keepdims=True)) / (3 * width) ** 0.5)
    return (weights / weights.sum(axis=2, keepdims=True) @ values).swapaxes(0, 1).reshape(length, -1)


def _apply_gelu(rows: Vectors) -> Any:
    return 0.5 * rows * (1 + np.tanh(rows * (0.7978846 + 0.0356774 * rows * rows)))


@cache
def _load_entailment_model() -> _Deberta:
    return _Deberta(get_or_create_entry(get_cache_entry(ENTAILMENT_MODEL), _convert_entailment_model))


def _convert_entailment_model(target: Path) -> None:
    """Write .npy files for memory mapping. Word embeddings are half the model, so they stay float16."""
    from safetensors.numpy import load_file

    target.mkdir()
    shutil.copyfile(download_file(ENTAILMENT_MODEL, "tokenizer.json"), target / "tokenizer.json")
    for stored_name, tensor in load_file(download_file(ENTAILMENT_MODEL, "model.safetensors")).items():
        name = stored_name.removeprefix("deberta.")
        np.save(target / f"{name}.npy", tensor if name == _WORD_EMBEDDINGS else tensor.astype("f4"))
