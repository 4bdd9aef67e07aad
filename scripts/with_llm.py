"""Run a command while llama.cpp serves a small chat model on loopback, named by RIG_TEST_LLM_URL.

    uv run scripts/with_llm.py pytest

`llama-server` must be on the PATH (conda-forge and Homebrew package it as llama.cpp). The first run downloads
SmolLM2-135M-Instruct and converts it to GGUF in the rig's cache. That model tests a client; it cannot judge.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx2

from rig.model_cache import download_files, get_or_create_entry
from rig.workers.agent_process import find_free_port

MODEL_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_TIMEOUT_S = 120


def read_tensors(path):
    """Yield each name and float32 array. NumPy has no bfloat16, which is the upper half of a float32."""
    import numpy as np
    import safetensors

    for name, tensor in safetensors.deserialize(path.read_bytes()):
        if tensor["dtype"] != "BF16":
            sys.exit(f"{path}: tensor {name} has dtype {tensor['dtype']}; expected BF16")
        bits = np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16
        yield name, bits.view("<f4").reshape(tensor["shape"])


def write_vocabulary(writer, model_directory):
    import gguf

    vocabulary = gguf.BpeVocab(model_directory)
    tokens = [token for token, _, _ in vocabulary.all_tokens()]
    added_tokens = json.loads((model_directory / "tokenizer.json").read_bytes())["added_tokens"]
    token_types = [gguf.TokenType.NORMAL] * len(tokens)
    for token in added_tokens:
        token_types[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    gguf.SpecialVocab(model_directory, load_merges=True).add_to_gguf(writer)


def convert_model(output_path):
    import gguf

    model_directory = download_files(MODEL_REPOSITORY, ["*.json", "model.safetensors"])
    config = json.loads((model_directory / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output_path, "llama")
    for key, add_value in {
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "max_position_embeddings": writer.add_context_length,
        "num_attention_heads": writer.add_head_count,
        "num_hidden_layers": writer.add_block_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
    }.items():
        add_value(config[key])
    write_vocabulary(writer, model_directory)

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in read_tensors(model_directory / "model.safetensors"):
        if ".q_proj." in name or ".k_proj." in name:
            # Transformers rotates the two halves of a head; llama.cpp rotates adjacent pairs.
            halves = weights.reshape(-1, 2, head_size // 2, weights.shape[1])
            weights = halves.transpose(0, 2, 1, 3).reshape(weights.shape)
        dtype = gguf.GGMLQuantizationType["Q8_0" if weights.ndim > 1 else "F32"]
        gguf_name = name_map.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(gguf_name, gguf.quantize(weights, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def wait_until_healthy(server, origin, log_path):
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if httpx2.get(f"{origin}/health", trust_env=False).is_success:
                return
        time.sleep(0.2)
    sys.exit(f"llama-server exited, or was not healthy within {START_TIMEOUT_S} s:\n{log_path.read_text()}")


def main():
    if not (command := sys.argv[1:]) or command[0] in ("-h", "--help"):
        sys.exit(__doc__)
    if not (server_path := shutil.which("llama-server")):
        sys.exit("llama-server is not on the PATH. Install llama.cpp, from conda-forge or Homebrew.")
    model_path, port = get_or_create_entry("test-llm/smollm2-135m.gguf", convert_model), find_free_port()
    options = ["--model", model_path, "--host", "127.0.0.1", "--port", str(port), "--ctx-size", "8192"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [server_path, *options, "--jinja", "--threads", "1"], stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_until_healthy(server, origin := f"http://127.0.0.1:{port}", Path(log.name))
            sys.exit(subprocess.call(command, env=os.environ | {"RIG_TEST_LLM_URL": f"{origin}/v1"}))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
