"""The commands of the README and of the chart's notes, pasted into a shell, on a new cluster."""

import json
import re

from tests.cluster.harness.cluster import ROOT, Cluster
from tests.cluster.harness.inputs import HUB_PORT
from tests.cluster.serving import CHAT, client_of, metric, pods
from tests.support.hub import serve_hub


def test_the_commands_lead_to_an_answer_from_a_model_on_the_hub(models, tmp_path):
    section = (ROOT / "README.md").read_text().partition("## On Kubernetes")[2]
    commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    files = {file.name: file.read_bytes() for file in (models / "model").iterdir()}

    with Cluster(tmp_path) as cluster, serve_hub(files, HUB_PORT):
        default = cluster.namespace("default")
        result = cluster.run("env", f"--chdir={ROOT}", "sh", "-ec", commands, check=False)
        assert result.returncode == 0, f"{result.stderr}\n{default.report()}"

        with client_of(default) as client:
            [model] = client.models.list()
            reply = client.chat.completions.create(model=model.id, **CHAT)
        assert f"uri: {model.id}," in commands and reply.choices[0].message.content
        [decode] = pods(default, "decode").values()
        assert metric(decode, "pdserve_kv_transfer_bytes_total")
        log = default.logs(decode["metadata"]["name"])
        assert "loaded in" in log and "/resolve/" not in log  # the real hub's download URLs are signed

        notes = cluster.helm("get", "notes", "pdserve", "--namespace=pdserve-system").stdout.splitlines()
        # The test node cannot forward ports, so the Service's own address stands in for that line.
        script = "\n".join(line for line in notes if line.startswith("  ") and "port-forward" not in line)
        printed = cluster.run(
            "sh", "-ec", script.replace("http://127.0.0.1:8000", default.url("demo-router"))
        )
        assert json.loads(printed.stdout.splitlines()[-1])["choices"][0]["message"]["content"]
