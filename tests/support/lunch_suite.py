"""A suite with comments, shorthands, secrets and settings that the console's form lacks."""

import yaml

LITERAL_API_KEY = "sk-typed-out-1234"
LUNCH = f"""\
# Lunch, by phone.
agent: {{url: "ws://127.0.0.1:9/ws", bearer_token: "${{LUNCH_TOKEN}}"}}
contexts:
  noon: {{store: Downtown, api_key: {LITERAL_API_KEY}}}
matchers:
  polite: {{says: please}}  # always
scenarios:
  # The usual.
  - id: combo
    context: [noon, {{lane: 2}}]
    noise: cafe
    speed: 1.10
    turns:
      - say: One combo  # no drink
        wait_ms: 50
      - dtmf: 411111111111111111
    expect: [polite, {{state: {{cart: {{total: 1.50}}}}}}]

  # Sides.
  - id: fries
    turns: [{{say: <img src=x onerror=alert(1)>}}]
    expect: [polite]

  - id: drink
    turns: [{{say: A cola}}]
    expect: [{{says: cola}}]
"""
DINNER = "agent: {url: 'ws://127.0.0.1:9/ws'}  # the same\nscenarios: []\n"


def write_suites(directory):
    (directory / "dinner.yaml").write_text(DINNER)
    (path := directory / "lunch.yaml").write_text(LUNCH)
    return path


def read_scenarios(path):
    return {scenario["id"]: scenario for scenario in yaml.safe_load(path.read_text())["scenarios"]}
