"""A real OpenAI-compatible server for tests."""

import os

from tests.support.programs import skip_outside_ci


def get_local_llm_url():
    """Any small model under `llama-server --jinja` will do."""
    return os.environ.get("RIG_TEST_LLM_URL") or skip_outside_ci(
        "RIG_TEST_LLM_URL is not set. Install llama.cpp, and run `uv run scripts/with_llm.py pytest`"
    )
