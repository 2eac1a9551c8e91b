"""`plan`'s advice on a fleet, and `profile`."""

import json
import re

import pytest
from typer.testing import CliRunner

from pdserve_api.errors import UserError
from pdserve_cli.__main__ import app
from pdserve_cli.plan.setups import setup_of
from pdserve_cli.plan.sizes import plan_deployment
from pdserve_tools.plan.profile import read_profile
from pdserve_tools.tiny import write_tiny
from tests.cli.test_plan import DENSE, configured
from tests.support.deployment import write_manifest
from tests.support.profiles import imagined_profile

TRAFFIC = ["--prompt-tokens=1000-3000", "--output-tokens=20-100", "--ttft=1", "--itl=0.01"]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr("pdserve_tools.plan.trial._LEAST_REQUESTS", 200)
    monkeypatch.setattr("pdserve_tools.plan.trial._MOST_FOR_WAITS", 200)


@pytest.fixture
def plan(tmp_path):
    manifest, _ = configured(tmp_path, DENSE)

    def plan(*options, content=None, **handoffs):
        (tmp_path / "profile.json").write_bytes(content or imagined_profile(**handoffs).encode())
        return run("plan", manifest, "--profile", tmp_path / "profile.json", *options)

    return plan


def test_a_slow_handoff_speaks_against_disaggregating_and_a_fast_one_for_it(plan):
    slow = plan(*TRAFFIC, "--rate=45", split=1e-4).stdout
    assert re.search(r"\n\nDo not disaggregate: run \d+ colocated workers on \d+ GPUs, for 45 requests", slow)
    assert "The measured handoff is 1.3 GB/s" in slow
    assert "paired: the profile has no measurement of it" in slow
    assert "each on one H200" in slow
    fast = plan(*TRAFFIC, "--rate=45", "--handoff=40", split=1e-4).stdout
    assert "Disaggregate: run 3 prefill and 1 decode worker on 4 GPUs" in fast
    assert "assumed to move 40 GB/s" in fast


def test_paired_pods_win_where_pauses_count_and_the_network_is_slow(plan):
    text = plan(*TRAFFIC, "--pause=0.02", "--gpus=2", split=1e-4, paired=1e-7).stdout
    assert re.search(r"colocated fleet needs prefill.maxBatchTokens: (256|512)\.", text)
    assert "Disaggregate within each pod: run 1 paired pod on 2 GPUs" in text


@pytest.mark.parametrize(
    ("topology", "protocol", "tokens"),
    [("split", "tcp", 2048), ("split", "rdma", 8192), ("paired", "tcp", 8192)],
)
def test_prefill_is_simulated_with_the_chunks_that_it_would_send(tmp_path, topology, protocol, tokens):
    sized = plan_deployment(configured(tmp_path, DENSE)[0], [f"transfer.protocol={protocol}"], 140)
    assert setup_of(sized, imagined_profile(split=1e-5, paired=0), topology).prefill.chunk_tokens == tokens


def test_targets_that_nothing_meets_are_explained(plan):
    result = plan(*TRAFFIC, "--itl=0.004", "--gpus=1", split=0)
    assert result.exit_code == 1
    assert re.search(r"colocated: even alone, only 0% .* 5\.1\d ms between tokens", result.stdout)
    assert "split: it needs at least 2 ranks" in result.stdout


def test_a_card_selects_the_shipped_profile_of_the_model(tmp_path, monkeypatch):
    manifest, _ = configured(tmp_path, DENSE)
    (shipped := tmp_path / "shipped").mkdir()
    (shipped / "one.json").write_bytes(imagined_profile().encode())
    monkeypatch.setattr("pdserve_tools.plan.profile.SHIPPED", shipped)
    assert "from a profile of the H200" in run("plan", manifest, *TRAFFIC, "--rate=1", "--card=h200").stdout
    with pytest.raises(UserError, match=r"no profile is shipped .* on the B200; .* with --card H200"):
        run("plan", manifest, *TRAFFIC, "--rate=1", "--card=B200")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--rate=1", "--ttft=1"], "give all of"),
        (TRAFFIC, "either --rate or --gpus"),
        ([*TRAFFIC, "--rate=1", "--gpus=1"], "either --rate or --gpus"),
        ([*TRAFFIC, "--rate=nan"], "--rate takes"),
        ([*TRAFFIC, "--gpus=0"], "--gpus takes"),
        ([*TRAFFIC, "--rate=1", "--itl=30"], "--itl takes .* seconds"),
        ([*TRAFFIC, "--rate=1", "--prompt-tokens=9-3"], "rising range"),
        ([*TRAFFIC, "--rate=1", "--output-tokens=0"], "above 0"),
        ([*TRAFFIC, "--rate=1", "--shared-prefix=1000"], "0 to 999"),
        ([*TRAFFIC, "--rate=1", "--prompt-tokens=200000"], "the context is 131,072"),
        ([*TRAFFIC, "--rate=1", "--set=decode.parallelism.tp=2"], "manifest has .* decode with tp 2"),
        ([*TRAFFIC, "--rate=1", "--images=1"], "reads no images"),
        ([*TRAFFIC, "--rate=1", "--images=-1"], "--images takes"),
        ([*TRAFFIC, "--rate=1", "--image-size=9x9"], "needs --images"),
        ([*TRAFFIC, "--rate=1", "--images=1", "--image-size=0x9"], "a width and a height"),
        ([*TRAFFIC, "--rate=1", "--images=1", "--image-size=9000x9000"], "a width and a height"),
        (["--set=device=cpu"], "the H200 does not apply"),
        (["--card=H200"], "only one of"),
    ],
)
def test_a_bad_question_is_explained(plan, options, cause):
    with pytest.raises(UserError, match=cause):
        plan(*options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"profile": 2}, r"\$\.profile"),
        ({"round_trip": -1}, "round_trip"),
        ({"prompts": {}}, "lacks `colocated`"),
        ({"decode": [{"streams": 1, "context": 9, "seconds": 1}] * 2}, "rising"),
    ],
)
def test_a_bad_profile_is_explained(plan, changes, cause):
    with pytest.raises(UserError, match=f"is not a profile.*{cause}"):
        plan(content=json.dumps(json.loads(imagined_profile().encode()) | changes).encode())


def test_a_profile_as_windows_saves_it_reads_the_same(tmp_path):
    profile = imagined_profile(split=1e-5)
    (path := tmp_path / "profile.json").write_text(profile.encode().decode(), "utf-16", newline="\r\n")
    assert read_profile(path) == profile


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--measure=split"], "takes colocated"),
        (["--measure=colocated=http://127.0.0.1:1"], "--card must name"),
        (["--output=config.json"], "this command did not write it"),
        (["--output=absent/profile.json"], "cannot write"),
    ],
)
def test_profile_refuses_before_it_starts_anything(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=cause):
        run("profile", configured(tmp_path, DENSE)[0], *options)


@pytest.mark.slow
def test_a_measured_profile_plans_a_fleet(tmp_path, monkeypatch):
    monkeypatch.setattr("pdserve_tools.plan.probes._REPEATS", 1)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_tiny("idefics3", tmp_path, images=True)
    spec = {"device": "cpu", "topology": "colocated", "speculative": {"method": "ngram"}}
    manifest = write_manifest(tmp_path / "manifest.yaml", ".", "idefics3", **spec)
    path = tmp_path / "profile.json"
    run("profile", manifest, "--output", path, "--measure=colocated", "--measure=split")
    profile = read_profile(path)
    assert [each.streams for each in profile.decode] == [1, 2, 4, 7, 14, 28]
    assert profile.long_decode.context > 4 * 512
    assert all(0 < each.transfer_seconds < each.seconds for each in profile.prompts["split"])
    lengths = ["--prompt-tokens=50", "--output-tokens=10", "--ttft=60", "--itl=10", "--rate=0.01"]
    text = run("plan", manifest, "--profile", path, *lengths).stdout
    assert "Do not disaggregate: run 1 colocated worker on 1 rank" in text
    assert "without the manifest's speculation" in text
    plain, with_image = (
        float(re.search(r"colocated .* 100\.0% +([\d.]+) /", each)[1])
        for each in (text, run("plan", manifest, "--profile", path, *lengths, "--images=1").stdout)
    )
    assert with_image > max(plain, 0.5 * 1000 * profile.screenshot.seconds)
