"""Convert public labelled conversations to sets for `rig calibrate`.

usage: convert_judge_sets.py DATA OUT

DATA holds judge-eva/ (from ServiceNow's EVA) and judge-tau-bench/ (from Sierra's tau-bench). Neither was
labelled by the rig's criteria, so each label maps to the closest ones, and a good judge may disagree.
"""

import argparse
import json
import shutil
from pathlib import Path

from rig.suite.writer import emit_block, escape_variables

EVA_BANDS = {1: "fail", 2: "warn", 3: "pass"}
EVA_CREDIT = "From ServiceNow's EVA (MIT licence), which calls these ratings human-labelled."


def read_records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]


def parse_json_or_text(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def attach_responses(events):
    """Results are paired with calls by their order, since some ids are used twice."""
    turns, unanswered = [], []
    for event in events:
        if "tool" in event:
            unanswered.append(event)
        if "response" not in event:
            turns.append(event)
        elif unanswered:
            unanswered.pop(0).update(event)
    return [turn for turn in turns if "tool" in turn or any(text.strip() for text in turn.values())]


def convert_eva_event(event):
    match event["event_type"]:
        case "tool_call":
            return {"tool": event["tool_name"], "arguments": event["params"]}
        case "tool_response":
            return {"response": event["response"]}
        case kind:
            return {"agent" if kind == "agent_utterance" else "caller": event["utterance"]}


def convert_eva_traces(path, label):
    for record in read_records(path):
        now = record.get("current_date_time")
        yield {
            "id": f"{path.stem}-{record['id']}",
            **({"facts": {"now": now}} if now else {}),
            "turns": attach_responses(map(convert_eva_event, record["trace"])),
            "labels": {label: EVA_BANDS[record["expected_rating"]]},
        }


def convert_eva_conciseness(path):
    for record in read_records(path):
        turns = record["conv_turns"]
        worst = min(turn["expected_rating"] for turn in turns if turn.get("expected_rating"))
        yield {
            "id": f"{path.stem}-{record['id']}",
            "turns": [{"agent" if turn["role"] == "agent" else "caller": turn["content"]} for turn in turns],
            "labels": {"dialogue": EVA_BANDS[worst]},
        }


def convert_tau_messages(messages):
    for message in messages:
        if message["role"] == "tool":
            yield {"response": parse_json_or_text(message["content"])}
        elif text := (message["content"] or "").replace("###STOP###", "").strip():
            yield {"agent" if message["role"] == "assistant" else "caller": text}
        for tool_call in message.get("tool_calls") or ():
            yield {
                "tool": tool_call["function"]["name"],
                "arguments": parse_json_or_text(tool_call["function"]["arguments"]),
            }


def convert_tau_calls(path):
    for record in read_records(path):
        yield {
            "id": record["id"],
            "goal": record["instruction"],
            "turns": attach_responses(convert_tau_messages(record["messages"])),
            "labels": {"goal": "pass" if record["reward"] else "fail"},
        }


def write_set(output_directory, name, description, prompt, calls, tools=None):
    shutil.copyfile(prompt, output_directory / f"{name}.md")
    content = {"description": description, "prompt": f"{name}.md", "tools": tools or {}, "calls": list(calls)}
    (output_directory / f"{name}.yaml").write_text(emit_block(escape_variables(content)) + "\n", "utf-8")
    print(f"{output_directory / name}.yaml: {len(content['calls'])} calls")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    output_directory, eva, tau = (
        arguments.out,
        arguments.data / "judge-eva",
        arguments.data / "judge-tau-bench",
    )
    if missing := [str(directory) for directory in (eva, tau) if not directory.is_dir()]:
        parser.error(f"the directory {missing[0]} does not exist. Check the `data` argument")
    output_directory.mkdir(parents=True, exist_ok=True)

    policy = eva / "agent_policy.md"
    tools = {tool["name"]: tool for tool in json.loads((eva / "agent_tools.json").read_text("utf-8"))}
    faithfulness = convert_eva_traces(eva / "faithfulness.jsonl", "facts+instructions+tools")
    write_set(
        output_directory, "eva-faithfulness", f"Faithfulness. {EVA_CREDIT}", policy, faithfulness, tools
    )
    progression = convert_eva_traces(eva / "conversation_progression.jsonl", "dialogue")
    write_set(
        output_directory, "eva-progression", f"Conversation progression. {EVA_CREDIT}", policy, progression
    )
    conciseness = convert_eva_conciseness(eva / "conciseness.jsonl")
    write_set(
        output_directory,
        "eva-conciseness",
        f"Conciseness, by each call's worst turn. {EVA_CREDIT}",
        policy,
        conciseness,
    )
    description = (
        "From Sierra's tau-bench (MIT licence). A call passes where the database ended as the task required."
    )
    write_set(
        output_directory,
        "tau-bench",
        description,
        tau / "policy.md",
        convert_tau_calls(tau / "conversations.jsonl"),
    )


if __name__ == "__main__":
    main()
