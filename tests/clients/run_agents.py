"""Real agents, unchanged, through tool loops on real workers, one of which is killed in mid-stream.

`make test-clients` installs them and runs this file.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.clients.isolated import KEY, MODEL, URL, run_isolated
from tests.clients.plays import ANSWER, COUNTING, SAID, WEATHER, sdk
from tests.router.agents import LOOPS, hermes
from tests.support.reciter import write_reciter

FOLDER = Path(os.environ.get("CLIENTS_VENV") or Path(sys.prefix) / "clients")
PROGRAMS = FOLDER / "node" / "node_modules" / ".bin"
KNOWN_TO_CODEX = "gpt-5.5"  # it gives a model that it knows a custom tool and a search for tools

PATCH = '*** Begin Patch\n*** Add File: note.txt\n+é "b"\n*** End Patch\n'
PLAYS = {
    "weather": WEATHER,
    "apply_patch": [
        [hermes("apply_patch", input=PATCH)],
        [hermes("tool_search", query="goal")],
        [hermes("goals__get_goal")],
        COUNTING,
    ],
    "exec_command": [
        ["<think>Ask ", "the shell.</think>", hermes("exec_command", cmd="echo $((6 * 7))")],
        [hermes("goals__get_goal")],
        COUNTING,
    ],
    "Bash": [
        ["<think>Try ", "Bash.</think>", hermes("Bash", command="echo forty-two")],
        [hermes("ToolSearch", query="select:CronList")],
        [hermes("CronList")],
        COUNTING,
    ],
}


def serve(folder, clients, *settings):
    return run_isolated(folder, write_reciter(folder / "model", PLAYS), clients, *settings)


def events(run):
    return [json.loads(line) for line in run.output.splitlines()]


def test_a_killed_worker_changes_nothing_for_the_sdks(tmp_path):
    clients = {protocol: sdk(protocol, "streamed") | {"kill": 2} for protocol in LOOPS}
    for run in serve(tmp_path, clients).values():
        assert ([each[:3] for each in json.loads(run.output)], run.failovers) == (SAID, 1)
        run.check_prefixes(turns=3)


def test_the_agents_sdk_with_its_default_model_class(tmp_path):
    command = [
        FOLDER / "agents" / "bin" / "python",
        Path(__file__).with_name("drive_agents.py"),
        f"openai/{MODEL}",
    ]
    env = {"OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_API_KEY": KEY, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    clients = {
        "whole": {"command": [*command, "whole"], "env": env},
        "streamed": {"command": [*command, "streamed"], "env": env, "kill": 2},
    }
    for form, run in serve(tmp_path, clients).items():
        called, cached = (
            [["weather", "Tromsø"], ["clock", "Oslo"]],
            [line["cached_tokens"] for line in run.requests],
        )
        assert json.loads(run.output) == {"answer": ANSWER, "called": called, "cached": cached}
        assert ({line["route"] for line in run.requests}, run.failovers) == (
            {"/v1/responses"},
            form == "streamed",
        )
        run.check_prefixes(turns=3)


@pytest.mark.parametrize(("model", "turns"), [(MODEL, 3), (KNOWN_TO_CODEX, 4)])
def test_codex(tmp_path, model, turns):
    provider = f'{{name="pdserve", base_url="{URL}/v1", env_key="PDSERVE_API_KEY"}}'
    command = [
        *(PROGRAMS / "codex", "exec", "--json", "--skip-git-repo-check", "--sandbox", "workspace-write"),
        *("-c", "model_context_window=131072"),
        *("-c", "model_provider=pdserve", "-c", f"model_providers.pdserve={provider}", "-m", model, "Count."),
    ]
    client = {"command": command, "env": {"PDSERVE_API_KEY": KEY}, "kill": turns - 1}
    run = serve(tmp_path, {"codex": client}, f"model.servedName={model}")["codex"]

    items = {each["item"]["type"]: each["item"] for each in events(run) if each["type"] == "item.completed"}
    assert (items["agent_message"]["text"], run.failovers) == (ANSWER, 1)
    if model == KNOWN_TO_CODEX:
        assert (run.home / "note.txt").read_text() == 'é "b"\n'
    else:
        assert items["command_execution"]["aggregated_output"].endswith("42\n")
    run.check_prefixes(turns)
    assert events(run)[-1]["usage"]["cached_input_tokens"] == sum(
        line["cached_tokens"] for line in run.requests
    )


def test_claude_code(tmp_path):
    command = [PROGRAMS / "claude", "--print", "--verbose", "--output-format", "stream-json", "Count."]
    env = {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_MODEL": MODEL}
    env |= {"ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL, "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072"}
    run = serve(tmp_path, {"claude": {"command": command, "env": env, "kill": 3}})["claude"]

    results = [each["message"]["content"][0] for each in events(run) if each["type"] == "user"]
    assert [bool(each.get("is_error")) for each in results] == [False] * 3
    assert results[0]["content"] == "forty-two"
    assert (events(run)[-1]["result"].strip(), run.failovers) == (ANSWER.strip(), 1)
    run.check_prefixes(turns=4)
