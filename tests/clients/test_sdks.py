"""The `openai` and `anthropic` SDKs, unchanged, through a tool loop on a prefill and a decode worker."""

import json

from tests.clients.isolated import run_isolated
from tests.clients.plays import SAID, WEATHER, sdk
from tests.router.agents import LOOPS
from tests.support.reciter import write_reciter


def test_each_turn_finds_the_previous_prompt_in_the_prefix_cache(tmp_path):
    model = write_reciter(tmp_path / "model", {"weather": WEATHER})
    clients = {protocol: sdk(protocol, "streamed") for protocol in LOOPS}

    for run in run_isolated(tmp_path, model, clients, "model.maxContext=4096").values():
        said = json.loads(run.output)
        assert [each[:3] for each in said] == SAID
        run.check_prefixes(turns=3)
        logged = [
            [line[f"{name}_tokens"] for name in ("prompt", "cached", "completion")] for line in run.requests
        ]
        assert [each[3:] for each in said] == logged
