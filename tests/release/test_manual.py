"""The commands and Python snippets of the last release's manual, run against this tree."""

import json
import re
import shlex
import shutil

import pytest

from benchmarks.gpu.shapes import real_config
from tests.e2e.streams import PROMPTS, ask
from tests.release.session import read_blocks

pytestmark = pytest.mark.slow

# These need a cluster, images or other servers, or are for those who work on pdserve itself.
_ELSEWHERE = re.compile(r"\b(docker|helm|kubectl) |^ *python -m |^make bench")
# How many other blocks each page has. The tests below run them all.
_COVERED = {
    "README.md": 3,
    "docs/api.md": 1,
    "docs/benchmarks.md": 2,
    "docs/cli.md": 3,
    "docs/deepseek.md": 1,
    "docs/glm.md": 1,
    "docs/kimi.md": 1,
    "docs/tools.md": 2,
    "docs/training.md": 1,
    "examples/drafts/smollm2-135m/README.md": 1,
}


@pytest.fixture(scope="module")
def pages(release):
    found = {}
    for block in read_blocks(release):
        if block.language in ("sh", "python") and not _ELSEWHERE.search(block.text):
            found.setdefault(block.page, []).append(block)
    assert {page: len(blocks) for page, blocks in found.items()} == _COVERED
    return found


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def assert_it_drafts(deployment):
    assert len(ask(deployment, "Hello", max_tokens=12, ignore_eos=True).tokens) == 12
    assert deployment.metrics("decode")["pdserve_spec_proposed_tokens_total"] > 0


def test_its_example_and_draft_serve_its_snippets_with_its_metrics(release, pages, session):
    start, snippet, _ = pages["README.md"]
    session.run(start.commands[0])
    assert session.python(snippet.text).strip()
    program = f"import pydantic\n{pages['docs/api.md'][0].text}\n{pages['docs/tools.md'][0].text}"
    assert session.python(f"{program}\nassert isinstance(reply.choices[0].message.parsed, City)").strip()
    assert "Paris" in session.run(
        pages["docs/cli.md"][0].commands[2], stdin="What is the capital of France?\n"
    )

    metrics = {role: session.deployment.metrics(role) for role in ("prefill", "decode")}
    table = re.findall(
        r"^\| `(\w+)` \| (both|prefill|decode) ", (release / "docs/metrics.md").read_text(), re.M
    )
    assert len(table) > 20
    for name, roles in table:
        for role in metrics if roles == "both" else [roles]:
            assert {name, f"{name}_count"} & metrics[role].keys(), (name, role)
    assert metrics["decode"]["pdserve_spec_accepted_tokens_total"] > 0


def test_the_readmes_other_models(pages, session):
    init, serve, init_tiny, serve_tiny = pages["README.md"][2].commands
    assert init.replace("mine", "manifest") == pages["docs/cli.md"][0].commands[0]
    session.run(init)
    session.run(serve)
    assert (
        "Paris"
        in ask(session.deployment, "What is the capital of France?", temperature=0, max_tokens=16).text
    )

    for page, place in (("docs/cli.md", 2), ("docs/deepseek.md", 0)):
        assert pages[page][place].commands == [init_tiny, "pdserve up tiny/manifest.yaml"]
    session.run(init_tiny)
    session.run(serve_tiny)
    assert_it_drafts(session.deployment)
    # A random model would think until its context is full.
    setting = pages["docs/api.md"][0].text.partition("for chunk")[0]
    thinking = pages["docs/tools.md"][1].text.replace('"high"', '"high", max_tokens=8')
    session.python(f"{setting}{thinking}assert reply.choices[0].message.reasoning_content")


@pytest.mark.parametrize(("page", "shape"), [("docs/glm.md", "glm"), ("docs/kimi.md", "k3")])
def test_a_familys_page(pages, session, page, shape):
    init, serve, plan = pages[page][0].commands
    session.run(init)
    session.run(serve)
    assert_it_drafts(session.deployment)
    (session.folder / "config.json").write_text(json.dumps(real_config(shape, draft=True)))
    draftless = " --set speculative=null" * (shape == "k3")  # its draft is on the hub too
    assert "weights per rank" in session.run(f"{plan} --set model.uri={session.folder}{draftless}")


def test_overrides_and_benchmarks(pages, session):
    session.run("pdserve init --tiny llama tiny")
    session.run("pdserve init tiny > manifest.yaml")
    replicas, (plain, ngram) = pages["docs/cli.md"][0].commands[1], pages["docs/cli.md"][1].commands
    load, (score, compare) = (block.commands for block in pages["docs/benchmarks.md"])
    write_lines(session.folder / "prompts.jsonl", ({"prompt": each} for each in PROMPTS))
    write_lines(
        session.folder / "test.jsonl",
        ({"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(4)),
    )

    # The tiny model has a token for each byte, so the long prompts need a longer context.
    config = json.loads((path := session.folder / "tiny/config.json").read_text())
    path.write_text(json.dumps(config | {"max_position_embeddings": 16384}))
    session.run(f"{replicas} {plain}")
    assert len(session.deployment.workers("decode")) == 2
    assert "tokens/s" in session.run(f"{load[0]} --max-tokens 8")
    session.run(score)
    session.run(f"{replicas} {ngram}")
    session.run(score.replace("--output a", "--output b"))
    assert session.deployment.metrics("decode")["pdserve_spec_steps_total"] > 0
    session.run(compare)


@pytest.mark.parametrize("page", ["docs/training.md", "examples/drafts/smollm2-135m/README.md"])
def test_training(pages, session, page):
    (command,) = pages[page][0].commands
    sources = re.findall(r"--weight ([\w-]+)=", command) or ["any"]
    records = ({"prompt": f"{source}: {each}", "source": source} for source in sources for each in PROMPTS)
    write_lines(session.folder / "prompts.jsonl", records)
    session.run(f"{command} --answers 8 --answer-tokens 8 --held-out 1 --steps 1 --vocabulary 256")
    words = shlex.split(command)
    shutil.rmtree(draft := session.folder / "examples/drafts/smollm2-135m")
    (session.folder / words[words.index("--output") + 1]).rename(draft)
    session.run("pdserve up examples/smollm2.yaml --set speculative.verify=static")
    assert_it_drafts(session.deployment)
