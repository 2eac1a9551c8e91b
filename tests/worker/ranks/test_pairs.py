"""Every two settings that the rules admit together run together, from a manifest to tokens."""

import itertools
import math

import msgspec
import pytest

from pdserve_api.launch import Listener
from pdserve_api.spec_to_launch import worker_launch
from pdserve_tools.tiny import write_tiny
from scripts.reference.parallelism import FACTORS, FAMILY, METHOD, SIZES, admitted, completed
from tests.support.ranks import assert_alike
from tests.support.slow import one_in
from tests.support.workers import colocated, disaggregated, random_prompt

TAPS_ONLY = ("eagle3", "dflash")  # they see no more of a family than a standalone DSpark draft does
UNROUNDED = {"dtype": "float32", "cache_rounding": False}
# The first repeats itself, so that an n-gram draft has something to propose.
REQUESTS = [
    {"prompt": [5] * 19, "max_tokens": 4, "logit_bias": {5: 50.0}},
    {"prompt": random_prompt(9), "max_tokens": 4},
]


def pairs_in(settings):
    return set(itertools.combinations(settings.items(), 2))


def ranks_in(settings):
    return sum(
        math.prod(settings[size] for size in role if size[-2:] != "ep") for role in (SIZES[:5], SIZES[5:])
    )


def covering_settings():
    """Greedily: each row starts from a missing pair, and takes on what adds more, up to eight ranks."""
    choices = [(field, value) for field, values in FACTORS.items() for value in values]
    wanted = [
        pair
        for pair in itertools.combinations(choices, 2)
        if pair[0][0] != pair[1][0]
        and not (pair[0][0] == FAMILY and pair[1][1] in TAPS_ONLY)
        and completed(*pair)
    ]
    missing, rows = set(wanted), []
    for pair in wanted:
        if pair in missing:
            row = completed(*pair)
            for field, value in choices * 2:
                other = row | {field: value}
                gains = len(pairs_in(other) & missing) > len(pairs_in(row) & missing)
                if gains and pair in pairs_in(other) and ranks_in(other) <= 8 and admitted(*other.items()):
                    row = other
            rows.append(row)
            missing -= pairs_in(row)
    return rows


def name_of(settings):
    sizes = [size[0] + size[-2:] for size in SIZES if settings[size] > 1]
    return "-".join([*(value for value in settings.values() if isinstance(value, str)), *sizes])


@pytest.fixture(scope="module")
def made():
    """Each checkpoint, and its answers on one rank."""
    return {}


@pytest.mark.parametrize("settings", one_in(6, covering_settings()), ids=name_of)
async def test_admitted_settings_answer_as_one_plain_rank_does(tmp_path, made, settings):
    family, method = settings[FAMILY], settings[METHOD]
    kind = family, "dspark" if method in (None, "ngram") else method
    if kind not in made:
        folder = write_tiny(family, tmp_path, quantised=False, method=kind[1])
        async with colocated(folder, architecture=family, **UNROUNDED) as pair:
            made[kind] = folder, await pair.generate_all(REQUESTS)
    folder, expected = made[kind]
    spec = admitted(*settings.items()).spec
    draft = str(folder / "draft") if spec.speculation("decode").draft else None

    def launched(role):
        launch = msgspec.structs.asdict(worker_launch(spec, role, Listener(port=0), draft_folder=draft))
        return {name: launch[name] for name in ("architecture", "ranks", "speculation", "transfer_backend")}

    prefill = launched("prefill") | {"max_batch_tokens": 16}
    async with disaggregated(folder, prefill=prefill, decode=launched("decode"), **UNROUNDED) as pair:
        assert_alike(await pair.generate_all(REQUESTS), expected)
        assert len(pair.prefill.worker.ranks) + len(pair.decode.worker.ranks) == ranks_in(settings)
        assert await pair.decode.metric("kv_transfer_bytes_total") > 0
        if method and spec.speculation("decode").verify == "static":  # adaptive may find that nothing pays
            assert await pair.decode.metric("spec_steps_total") > 0
