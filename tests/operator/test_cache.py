import itertools

import pytest

from pdserve_operator.kube.cache import Cache

KEY = ("team", "demo")


def service(version, name="a", owner="demo"):
    metadata = {"namespace": "team", "name": name, "labels": {"pdserve.dev/deployment": owner}}
    return {"kind": "Service", "metadata": metadata | {"resourceVersion": str(version)}}


def listing(version, *items):
    return {"metadata": {"resourceVersion": str(version)}, "items": items}


NEWS = [
    lambda cache: cache.put(service(9)),
    lambda cache: cache.replace("Service", listing(10, service(9))),
    lambda cache: cache.drop(service(11)),
    lambda cache: cache.replace("Service", listing(12)),
    lambda cache: cache.put(service(13)),
]


@pytest.mark.parametrize(("count", "expected"), [(2, [service(9)]), (3, []), (4, []), (5, [service(13)])])
def test_the_order_of_news_does_not_matter(count, expected):
    for order in itertools.permutations(NEWS[:count]):
        cache = Cache(lambda key: None)
        for tell in order:
            tell(cache)
        assert cache.children(KEY, "Service") == expected


def test_a_listing_finds_a_missed_deletion():
    cache = Cache((woken := []).append)
    cache.put(service(1), announce=False)
    cache.replace("Service", listing(2))
    assert (cache.children(KEY, "Service"), woken) == ([], [KEY])


def test_a_relabelled_child_wakes_its_former_owner():
    cache = Cache((woken := []).append)
    cache.put(service(1), announce=False)
    cache.put(service(2, owner="other"))
    assert (cache.children(KEY, "Service"), woken) == ([], [KEY, ("team", "other")])
