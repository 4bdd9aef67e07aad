"""Edge cases of editing suites, through the JSON API."""

import pytest

from tests.support.lunch_suite import DINNER, LITERAL_API_KEY, LUNCH, read_scenarios, write_suites
from tests.support.showroom import build_conversation

NEW = {"id": "new", "turns": [{"say": "Hi"}], "expect": ["polite"]}


@pytest.fixture
def lunch(console):
    return write_suites(console.directory)


@pytest.fixture
def suite_request(client):
    """Send a suite request. Uses the suite's current version unless `body` has one."""

    def ask(method, route, body=None, suite="lunch.yaml", **query):
        if body is not None and "version" not in body and route != "/export":
            current = client.get(
                "/api/suite" + "/file" * (route == "/file"), params={"suite": suite} | query
            ).json()
            body = {"version": current.get("suite", current)["version"]} | body
        return client.request(method, f"/api/suite{route}", params={"suite": suite} | query, json=body)

    return ask


def test_saving_unchanged_part_leaves_file_identical(suite_request, lunch):
    for kind, name in (
        ("scenarios", "combo"),
        ("scenarios", "drink"),
        ("matchers", "polite"),
        ("contexts", "noon"),
    ):
        part = suite_request("GET", f"/parts/{kind}", name=name).json()
        for form in ("value", "yaml"):
            assert suite_request("PUT", f"/parts/{kind}", {form: part[form]}, name=name).status_code == 200
            assert lunch.read_text() == LUNCH


def test_yaml_comments_are_saved_with_original_line_endings(suite_request, lunch):
    lunch.write_bytes(LUNCH.replace("\n", "\r\n").encode())
    text = suite_request("GET", "/parts/scenarios", name="combo").json()["yaml"]
    suite_request("PUT", "/parts/scenarios", {"yaml": text.replace("The usual", "A classic")}, name="combo")
    suite_request("POST", "/parts/scenarios", {"yaml": "# Why.\nid: new\nturns: []  # none\nexpect: polite"})
    added = "\n  # Why.\n  - id: new\n    turns: []  # none\n    expect: polite\n"
    assert lunch.read_bytes().decode() == (LUNCH.replace("The usual", "A classic") + added).replace(
        "\n", "\r\n"
    )


@pytest.mark.parametrize(
    ("change", "key_path"),
    [
        ({"id": "fries"}, ["id"]),
        ({"id": " "}, ["id"]),
        ({"expect": []}, ["expect"]),
        ({"expect": ["rude"]}, ["expect", 0]),
        ({"expect": [{"order": [{"item": "a", "quantity": 0}]}]}, ["expect", 0, "order", 0, "quantity"]),
        ({"turns": [{"say": "Hi"}, {"audio": "../../elsewhere.wav"}]}, ["turns", 1, "audio"]),
        ({"turns": 7}, ["turns"]),
        ({"context": "dusk"}, ["context"]),
    ],
)
def test_validation_error_has_key_path_and_blocks_save(suite_request, lunch, change, key_path):
    response = suite_request("POST", "/parts/scenarios", {"value": NEW | change})
    assert (response.status_code, [item["place"] for item in response.json()["fields"]]) == (400, [key_path])
    assert lunch.read_text() == LUNCH


def test_every_edit_rejects_stale_version(suite_request, lunch):
    stale = {"version": suite_request("GET", "").json()["suite"]["version"]}
    lunch.write_text(disk_text := LUNCH + "# more\n")
    edits = [
        ("POST", "/parts/scenarios", {"value": NEW}),
        ("POST", "/delete", {"names": ["fries"]}),
        ("POST", "/duplicate", {"names": ["fries"]}),
        ("POST", "/move", {"names": ["fries"], "to": "dinner.yaml"}),
        ("POST", "/import", {"files": [{"name": "a.yaml", "text": "turns: []\nexpect: polite"}]}),
        ("PUT", "/file", {"yaml": DINNER}),
    ]
    assert {suite_request(method, route, stale | body).status_code for method, route, body in edits} == {409}
    assert (lunch.read_text(), lunch.with_name("dinner.yaml").read_text()) == (disk_text, DINNER)


def test_invalid_suite_accepts_only_edits_that_add_no_error(suite_request, lunch):
    lunch.write_text('seed: "${UNSET_SEED}"\n' + LUNCH.replace("say: A cola", "sey: A cola"))
    assert "sey" in suite_request("GET", "").json()["suite"]["trouble"]
    assert suite_request("POST", "/parts/scenarios", {"value": NEW | {"expect": []}}).status_code == 400
    assert suite_request("POST", "/duplicate", {"names": ["drink"]}).status_code == 400
    assert (
        suite_request("PUT", "/file", {"yaml": LUNCH.replace("expect: [polite]\n", "\n")}).status_code == 400
    )
    assert suite_request(
        "PUT", "/parts/scenarios", {"value": NEW | {"speed": "${UNSET_SPEED}"}}, name="drink"
    ).is_success
    assert read_scenarios(lunch)["new"]["speed"] == "${UNSET_SPEED}"


def test_one_of_two_scenarios_with_the_same_id_is_not_deleted_with_the_other(suite_request, lunch):
    lunch.write_text(twice := LUNCH.replace("id: drink", "id: fries"))
    assert "two scenarios" in suite_request("POST", "/delete", {"names": ["fries"]}).json()["detail"]
    assert lunch.read_text() == twice


@pytest.mark.parametrize("end", ["", 'seed: "${LUNCH_TOKEN}"\n', "oops: [\n"])
def test_no_response_contains_a_secret(suite_request, client, lunch, monkeypatch, end):
    monkeypatch.setenv("LUNCH_TOKEN", "from-the-environment-" + "x" * 80)
    lunch.write_text(
        LUNCH
        + "llm:\n  model: m\n  base_url: http://me:in-the-url@127.0.0.1:9\n"
        + "  api_key: >-\n    on-the-next-line\n"
        + "x-start: bot --api-key in-an-option --port 1\n"
        + end
    )
    queries = ["", "&kind=contexts&name=noon", "&name=combo"]
    paths = ["/suites", "/suite", "/suite/edit", "/suite/file", "/api/suite", "/api/suite/file"]
    responses = [client.get(f"{path}?suite=lunch.yaml{query}") for path in paths for query in queries]
    responses += [suite_request("POST", "/export", {"shape": shape}) for shape in ("rig", "google")]
    responses.append(suite_request("POST", "/parts/scenarios", {"value": NEW | {"seed": "a${LUNCH_TOKEN}"}}))
    bodies = "".join(item.text for item in responses)
    assert "Downtown" in bodies and max(item.status_code for item in responses) < 500
    assert not [
        item
        for item in (LITERAL_API_KEY, "from-the-env", "in-the-url", "on-the-next", "in-an-opt")
        if item in bodies
    ]


def test_unset_variable_is_exported_unexpanded(suite_request, lunch):
    lunch.write_text(LUNCH.replace(LITERAL_API_KEY, '"${UNSET_KEY}"').replace("Downtown", '"${UNSET_STORE}"'))
    assert 'api_key: "${UNSET_KEY}"' in suite_request("POST", "/export", {}).json()["text"]
    assert 'store: "${UNSET_STORE}"' in suite_request("POST", "/export", {"shape": "google"}).json()["text"]


def test_nothing_outside_the_project_is_read_or_written(suite_request, client, lunch, tmp_path):
    (outside := tmp_path / "outside.yaml").write_text(
        text := DINNER.replace("[]", "[{id: hidden, turns: []}]")
    )
    lunch.with_name("link.yaml").symlink_to(outside)
    lunch.with_name("keys.yaml").write_text("some: thing\n")
    assert [
        suite_request("GET", "/file", suite=name).status_code
        for name in ("../outside.yaml", "link.yaml", "keys.yaml")
    ] == [403, 403, 404]
    assert suite_request("GET", "/file", file="keys.yaml").status_code == 404
    assert suite_request("POST", "/move", {"names": ["fries"], "to": "link.yaml"}).status_code == 403
    including = DINNER + "include: [../outside.yaml]\n"
    assert (
        suite_request("POST", "/import", {"files": [{"name": "a.yaml", "text": including}]}).status_code
        == 400
    )
    assert "outside the project" in suite_request("PUT", "/file", {"yaml": including}).json()["detail"]
    assert (
        client.post("/api/suites", json={"name": "a", "url": "ws://a", "file": "../a.yaml"}).status_code
        == 400
    )
    assert (lunch.read_text(), outside.read_text(), (tmp_path / "a.yaml").exists()) == (LUNCH, text, False)
    lunch.write_text(including)
    assert (
        "hidden" not in suite_request("GET", "").text
        and suite_request("POST", "/export", {}).status_code == 400
    )


def test_included_file_is_edited_in_place_and_not_listed(suite_request, client, lunch):
    (part := lunch.parent / "cases" / "more.yaml").parent.mkdir()
    part.write_text(
        text := "scenarios:\n  - id: clip  # real\n    turns: [{audio: a.wav}]\n    expect: polite\n"
    )
    lunch.write_text(LUNCH + "include: [cases/*.yaml]\n")
    source_text = suite_request("GET", "/parts/scenarios", name="clip").json()["yaml"]
    assert "cases/a.wav" in source_text
    suite_request("PUT", "/parts/scenarios", {"yaml": source_text.replace("real", "recorded")}, name="clip")
    assert part.read_text() == text.replace("real", "recorded")
    assert [item["file"] for item in client.get("/api/suites").json()] == ["dinner.yaml", "lunch.yaml"]


def test_a_matcher_is_deleted_only_once_no_scenario_names_it(suite_request, lunch):
    deletion = {"kind": "matchers", "names": ["polite"]}
    assert "uses the matcher" in suite_request("POST", "/delete", deletion).json()["detail"]
    suite_request("POST", "/delete", {"names": ["combo", "fries"]})
    assert suite_request("POST", "/delete", deletion).is_success and "polite" not in lunch.read_text()


def test_last_result_ignores_reruns_and_flags_edits(suite_request, showroom):
    showroom.add_run(
        "old", [("combo", build_conversation()), ("allergy", build_conversation())], with_audio=False
    )
    showroom.add_run("new", [("combo", build_conversation(("forbidden",)))], with_audio=False)
    showroom.add_run("again", [("combo", build_conversation())], with_audio=False, reason="rerun")
    showroom.path.write_text(showroom.path.read_text().replace("id: allergy,", "id: allergy, speed: 2,"))
    rows = suite_request("GET", "", suite=showroom.path.name).json()["scenarios"]
    last_results = {
        row["id"]: (last["run"], last["verdict"], last["is_edited_since"])
        for row in rows
        if (last := row["last"])
    }
    assert last_results == {"combo": ("new", "fail", False), "allergy": ("old", "pass", True)}


def test_a_long_suite_is_paged_and_searched(client, lunch):
    lunch.write_text(
        LUNCH + "".join(f"  - {{id: case-{n}, turns: [], expect: polite}}\n" for n in range(250))
    )
    rows = [client.get(f"/suite?suite=lunch.yaml&{query}").text for query in ("", "at=case-249", "q=COLA")]
    assert [item.count('class="row-link"') for item in rows] == [100, 53, 1]
