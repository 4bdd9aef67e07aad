"""Generating personas into a suite."""

import asyncio
import json

import pytest
from ruamel.yaml import YAML

from rig.errors import BadInput
from rig.experiments.personas import write_personas
from rig.suite.hashing import describe_stale_personas
from rig.suite.loader import load_suite
from rig.suite.writer import append_scenarios, replace_setting
from tests.support.chat_agent import serve_chat_agent

SUITE = """\ufeff# Ours.
agent: {url: "ws://127.0.0.1:9", prompt: prompt.md}
personas: {llm: {base_url: "%s", retries: 0}}
scenarios:
    -   id: mine   # written by a person
        persona: No
        expect: [{says: 0123}]

# The seed.
seed: 7
""".replace("\n", "\r\n")


def generate_persona_reply(messages):
    request = messages[-1]["content"]
    if "wary" in request:
        return "I cannot."
    facts = [{"name": "home", "value": "${HOME}"}, {"name": "note", "value": "a: b #1"}]
    return json.dumps({"goal": f"Ask about {request.split()[1]}", "gender": "female", "facts": facts})


def test_stale_personas_are_regenerated_unless_edited(write_suite):
    with serve_chat_agent(generate_persona_reply) as (model, requests):
        before = SUITE % model["url"]
        path, prompt = write_suite(before), write_suite("Burgers.", "prompt.md")
        result = asyncio.run(write_personas(path, 3))
        assert (len(requests), list(result.failed)) == (3, ["distrustful-callback-3"])
        assert list(result.added) == ["cooperative-success-1", "busy-refusal-2"]
        head, tail = before.split("\r\n\r\n")
        text = path.read_bytes().decode()
        assert (text.startswith(head), text.endswith(tail), "\n" in text.replace("\r\n", "")) == (
            True,
            True,
            False,
        )
        assert load_suite(path).suite.scenarios[1].persona.facts == {"home": "${HOME}", "note": "a: b #1"}
        assert describe_stale_personas(load_suite(path), result.added) is None
        assert len(asyncio.run(write_personas(path)).fresh) == len(requests) - 1 == 2

        edited = text.replace("Ask about Burgers.", "Mine now.", 1).replace(
            "type: busy", "type: busy  # rush"
        )
        path.write_bytes(edited.encode())
        prompt.write_text("Pizza.")
        assert "made: busy-refusal-2." in describe_stale_personas(load_suite(path), result.added)
        renewed = asyncio.run(write_personas(path))
    assert (list(renewed.renewed), renewed.edited) == (["busy-refusal-2"], ["cooperative-success-1"])
    source = load_suite(path)
    assert [scenario.persona.goal for scenario in source.suite.scenarios] == [
        "No",
        "Mine now.",
        "Ask about Pizza.",
    ]
    assert "# rush" in source.document.text
    assert describe_stale_personas(source, result.added) is None


def test_generation_requires_prompt_and_model(write_suite):
    write_suite("Burgers.", "prompt.md")
    for agent, cause in (("", "agent.prompt"), (", prompt: prompt.md", "language model")):
        with pytest.raises(BadInput, match=cause):
            asyncio.run(write_personas(write_suite(f"agent: {{url: 'ws://127.0.0.1:9'{agent}}}")))


@pytest.mark.parametrize(
    "text",
    [
        "agent: {}  # note",
        "scenarios:  # note\nagent: {}\n",
        "scenarios: []\nagent: {}\n# note",
        '{"agent": {}} # note',
        "scenarios: [{id: a},]  # note\n",
        "scenarios:\n- id: a\n  description: |\n    # note\n",
        "x-a: &a {id: a}\nscenarios:\n  - *a\n# note\nagent: {}",
        "scenarios:\n  - id: a # note",
    ],
)
def test_scenarios_can_be_edited_in_any_yaml_layout(text):
    load_yaml = YAML(typ="safe", pure=True).load
    existing = load_yaml(text).get("scenarios") or []
    added = append_scenarios(text, [{"id": "new", "persona": {"goal": "Go."}, "seed": 1}])
    changed = replace_setting(added, len(existing), "persona", {"goal": "Stop.", "facts": {"a": "1"}})
    new = {"id": "new", "persona": {"goal": "Stop.", "facts": {"a": "1"}}, "seed": 1}
    assert load_yaml(changed) == load_yaml(text) | {"scenarios": [*existing, new]}
    assert "# note" in changed
