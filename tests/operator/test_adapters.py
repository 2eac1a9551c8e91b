"""The operator's lists of adapters, their pins, their status and the Job that fetches them."""

import json

import msgspec
from msgspec import structs

from pdserve_api.fleet_report import AdapterReport, Traffic
from pdserve_operator.adapters import adapter_status, next_lists
from pdserve_operator.render.pods import router_pod, worker_pod
from pdserve_operator.revisions import template_hash
from pdserve_operator.traffic import Routing
from pdserve_operator.workers import next_step
from tests.operator.examples import NOW, context, report
from tests.operator.test_downloads import CACHE, Rig, observe, variables

SQL = "model.adapters=[{name: sql, uri: owner/sql}]"
BOTH = "model.adapters=[{name: sql, uri: owner/sql}, {name: poems, uri: ./poems}]"


def lists(override, recorded=None, revisions="a", reports=()):
    return next_lists(recorded or {}, context(override).spec, list(revisions), reports)


def reporting(source, **state):
    return structs.replace(report(), adapters={"a": [AdapterReport(source=source, **state)]})


def pin(source, fingerprint="f1"):
    return structs.replace(source, fingerprint=fingerprint, commit="c" * 40)


def test_the_list_is_in_no_pod_and_only_the_memory_replaces_workers():
    def rendered(own):
        hashes = own.revision, template_hash(own.spec, "decode", own.revision)
        return hashes, worker_pod(own, "decode", "image"), router_pod(own)

    assert rendered(context()) == rendered(context(BOTH))
    plain, larger = (rendered(context(*each))[0] for each in ([], ["model.adapterMemory=2Gi"]))
    assert plain[0] == larger[0] and plain[1] != larger[1]


def test_the_first_pin_stays_until_the_entry_changes():
    [source] = (first := lists(SQL))["a"]
    held = lists(SQL, first, reports=[reporting(pin(source)), reporting(pin(source, "f2"))])
    assert held == {"a": [pin(source)]}
    assert lists(BOTH, held, reports=[reporting(pin(source, "f2"))])["a"][0] == pin(source)
    assert not lists(SQL.replace("owner/sql", "owner/next"), held)["a"][0].fingerprint
    assert lists("model.adapters=[]", held) == {}
    assert lists(SQL, {}, reports=[reporting(pin(source))]) == first
    stored = msgspec.json.encode(Traffic(adapters=held))
    assert msgspec.json.decode(stored, type=Traffic).adapters == held


def test_an_older_revision_keeps_its_own_version_of_the_names_that_remain():
    recorded = {"a": list(map(pin, lists(BOTH)["a"]))}
    moved = lists(SQL.replace("owner/sql", "owner/next"), recorded, "ba")
    assert (moved["a"], [each.uri for each in moved["b"]]) == (recorded["a"][:1], ["owner/next"])
    assert lists(SQL, recorded, "b") == {"b": recorded["a"][:1]}


def test_an_adapter_is_ready_once_every_router_says_so():
    def state(*reports, is_fetching=False):
        status = adapter_status([source], "a", reports, is_fetching=is_fetching)
        return status.entries[0]["state"], [each.message for each in status.problems]

    source = pin(lists(SQL)["a"][0])
    loaded, refused = reporting(source, is_loaded=True), reporting(source, problem="too large")
    assert state(loaded, loaded) == ("Ready", [])
    assert state(loaded, report()) == state(refused, is_fetching=True) == ("Loading", [])
    assert state(loaded, refused) == ("Refused", ["adapter 'sql': too large"])


async def test_with_a_cache_a_job_of_their_own_fetches_them_and_holds_no_worker_back():
    async def converge(*overrides):
        own = context(CACHE, *overrides)
        step = next_step(own, {"prefill": 1, "decode": 1}, [], [], observe([], {}, NOW), Routing())
        return await rig.downloads.converge(step)

    rig = Rig()
    await converge()
    rig.end_job("Complete")
    download = await converge(BOTH)
    [job] = [each for each in rig.all("Job") if "-lora-" in each["metadata"]["name"]]
    launch = json.loads(variables(job["spec"]["template"])["PDSERVE_LAUNCH"])
    assert launch["adapters"] == [{"name": "sql", "uri": "owner/sql"}]
    assert download.is_fetching_adapters and not download.waiting
    assert not (await converge()).is_fetching_adapters and len(rig.all("Job")) == 1
