import asyncio
import json
from contextlib import closing

import pytest

from rig.api import plan_suite
from rig.api.rerun import plan_rerun
from rig.errors import BadInput
from rig.experiments.sweep import get_point_name, plan_sweep
from rig.runner.connection import create_connection_params
from rig.runner.context import create_run_record
from rig.store.store import Store
from rig.workers.agent_process import find_free_port, start_agent
from tests.support.runs import create_call

CHAT = "transport: chat, url: 'http://127.0.0.1:9/v1'"
PHONE = "transport: twilio, url: 'ws://127.0.0.1:9/ws'"


@pytest.fixture
def suite(write_suite):
    def write(agent, rest):
        return write_suite(
            f"agent: {{{agent}}}\n{rest}\nscenarios: [{{id: a, turns: [], expect: {{says: hi}}}}]"
        )

    return write


def plan_with_profile(path):
    return plan_suite(path, {"profile": "p"})


def test_profile_overrides_a_models_request_fields(suite, write_suite):
    write_suite("Be brief.", "v2.md")
    agent = f"{CHAT}, model: old, parameters: {{top_p: 1, audio: {{voice: ash, speed: 1}}}}"
    rest = "profiles: {p: {model: new, prompt: v2.md, parameters: {temperature: 0.2, audio.speed: 1.5}}}"
    connection = create_connection_params(plan_with_profile(suite(agent, rest)).source.suite.agent)
    assert connection.request_fields == {
        "top_p": 1,
        "temperature": 0.2,
        "audio": {"voice": "ash", "speed": 1.5},
    }
    assert (connection.model, connection.prompt) == ("new", "Be brief.")


def test_profile_sets_a_carriers_custom_parameters(suite):
    plan = plan_with_profile(
        suite(f"{PHONE}, parameters: {{store: 7}}", "profiles: {p: {parameters: {vad.ms: 300}}}")
    )
    assert create_connection_params(plan.source.suite.agent).parameters == {"store": "7", "vad.ms": "300"}


def test_env_reaches_the_command(suite, tmp_path):
    agent = f"url: 'ws://127.0.0.1:{find_free_port()}', command: 'echo $A $B', env: {{A: 1, B: 2}}"
    settings = plan_with_profile(suite(agent, "profiles: {p: {env: {B: 007}}}")).source.suite.agent

    async def start():
        async with start_agent(settings, tmp_path, tmp_path / "log", str):
            pass

    asyncio.run(start())
    assert (tmp_path / "log").read_text() == "1 007\n"


def test_a_version_changes_with_any_value_and_the_prompts_text_but_not_with_order(suite, write_suite):
    def version(parameters, prompt="one"):
        write_suite(prompt, "p.md")
        rest = f"profiles: {{p: {{prompt: p.md, parameters: {{{parameters}}}}}}}"
        return plan_with_profile(suite(CHAT, rest)).profile.version

    assert version("a: 1, b: 2") == version("b: 2, a: 1")
    assert len({version("a: 1"), version("a: 2"), version("a: 1", "two")}) == 3


def test_a_rerun_has_the_profiles_values_and_the_store_has_no_secret(suite, monkeypatch):
    monkeypatch.setenv("VOICE_KEY", "from-the-environment")
    rest = "profiles:\n  p: {env: {KEY: '${VOICE_KEY}', SESSION_MS: 1000}, parameters: {n: 2}}"
    plan = plan_with_profile(
        suite(f"{PHONE}, command: bot", rest + "\n  q: {env: {API_KEY: typed-right-in}}")
    )
    with closing(Store()) as store:
        run = create_run_record(plan, store, {})
        store.add_run(run, plan.source.stored_text)
        store.add_call(run.id, 0, create_call(scenario_hash=plan.calls[0].scenario_hash), None)
        stored = store.load(run.id).model_dump_json() + store.load_suite_text(run.id)
    assert "from-the-environment" not in stored and "typed-right-in" not in stored
    again, _ = plan_rerun(run.id, None, {}, None, None)
    agent = again.source.suite.agent
    assert (agent.env, agent.parameters) == ({"KEY": "from-the-environment", "SESSION_MS": "1000"}, {"n": 2})
    assert again.profile == plan.profile


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("profiles: {pp: {}}", "there is no profile 'p'. Did you mean 'pp'"),
        ("profiles: {p: {env: {A: 1}}}", ":2: `env` reaches only an agent that the rig starts"),
        ("profiles: {p: {env: {A B: 1}}}", ":2: .*is not an environment variable name"),
        ("profiles: {p: {model: big}}", ":2: the twilio transport cannot choose"),
        ("profiles: {p: {prompt: gone.md}}", ":2: cannot read .*gone.md"),
        ("profiles: {p: {temperature: 1}}", ":2: there is no setting named 'temperature'.*parameters"),
        ("profiles: {p: {parameters: {a: 1}}}\ncontext: {a: 2}", ":2: `context` sets 'a' too"),
    ],
)
def test_ineffective_profile_is_rejected(suite, rest, message):
    with pytest.raises(BadInput, match=message):
        plan_with_profile(suite(PHONE, rest))


def list_point_names(path, changes=None, **options):
    return [get_point_name(plan) for plan in plan_sweep(path, changes or {}, **options).plans]


def test_grid_has_every_combination_with_distinct_versions(suite):
    plans = plan_sweep(suite(CHAT, "sweep: {model: [s, l], parameters: {t: [0, 0.5, 0]}}"), {}).plans
    assert [*map(get_point_name, plans)] == [
        "model=s, t=0",
        "model=s, t=0.5",
        "model=l, t=0",
        "model=l, t=0.5",
    ]
    assert len({plan.profile.version for plan in plans}) == 4
    assert {(plan.reason, plan.profile.sweep) for plan in plans} == {("sweep", plans[0].profile.sweep)}
    with pytest.raises(ValueError, match="frozen"):
        plans[0].profile.parameters = {}


def test_one_at_a_time_sweep_skips_the_baseline_values(suite):
    rest = "sweep: {strategy: one_at_a_time, parameters: {t: [0, 1], p: [3]}}"
    rest += "\nprofiles: {hot: {parameters: {t: 1}}}"
    path = suite(f"{CHAT}, parameters: {{t: 0}}", rest)
    assert list_point_names(path) == ["as it is", "t=1", "p=3"]
    assert list_point_names(path, profile="hot") == ["hot, as it is", "hot, t=0", "hot, p=3"]


def test_random_points_follow_the_seed_and_never_repeat(suite):
    axis = "{from: 0, to: 1, step: 0.001}"
    path = suite(CHAT, f"sweep: {{strategy: random, points: 5, parameters: {{a: {axis}, b: {axis}}}}}")
    assert list_point_names(path, seed=1) == list_point_names(path, seed=1) != list_point_names(path, seed=2)
    assert len(set(list_point_names(path))) == 5
    with pytest.raises(BadInput, match="1,002,001 points"):
        list_point_names(path, {"strategy": "grid"})
    assert sorted(list_point_names(suite(CHAT, "sweep: {strategy: random, parameters: {a: [1, 2]}}"))) == [
        "a=1",
        "a=2",
    ]


def test_a_range_has_exact_values_and_both_ends(suite):
    plans = plan_sweep(suite(CHAT, "sweep: {parameters: {t: {from: 0.1, to: 0.3, step: 0.1}}}"), {}).plans
    assert json.dumps([plan.profile.parameters["t"] for plan in plans]) == "[0.1, 0.2, 0.3]"


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("", "has no `sweep`"),
        ("sweep: {points: 3}", "varies nothing"),
        ("sweep: {parameters: {t: []}}", ":2: t: this has no values"),
        ("sweep: {parameters: {t: {from: 0, to: 1}}}", ":2: t: this takes a list of values, or"),
        ("sweep: {parameters: {t: {from: 0, to: 1, step: 0}}}", ":2: t: a range rises"),
        ("sweep: {parameters: {t: {from: 0, to: inf, step: 1}}}", ":2: t: from, to and step take numbers"),
        ("sweep: {parameters: {t: [1]}, scenarios: [aa]}", ":2: there is no scenario 'aa'. Did you mean 'a'"),
        ("sweep: {prompt: [a.md]}", ":2: an agent on this transport reads its own prompt"),
        ("sweep: {env: {A: [1]}}", ":2: `env` reaches only"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_call(suite, rest, message):
    with pytest.raises(BadInput, match=message):
        list_point_names(suite(PHONE, rest))
