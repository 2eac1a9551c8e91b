"""Lists the features that users can combine, and draws combinations in which every pair of them meets."""

import functools
import itertools
import random
from typing import NamedTuple

from pdserve_api import ManifestError, admit
from pdserve_api.families import FAMILIES
from pdserve_tools.tiny.towers import TOWERS

SEED = 0
NAME = "tiny"
# A resume computes generated tokens on prefill, so both roles must add in one order.
RANKS = {
    "1": {},
    "tp": {"tp": 2},
    "ep": {"tp": 2, "ep": 2},
    "dp": {"dp": 2, "ep": 2},
    "pp": {},
    "cp": {"dp": 2},
}
PREFILL_RANKS = {"pp": {"pp": 2}, "cp": {"cp": 2}}
FEATURES = {  # with the first of each, a combination breaks the fewest rules
    "family": tuple(FAMILIES),
    "weights": ("published", "fp8", "int4", "nvfp4", "load_fp8", "load_int8"),
    "cache": ("auto", "fp8"),
    "draft": (None, "ngram", "mtp", "dspark", "eagle3", "dflash"),
    "verify": ("static", "adaptive"),
    "topology": ("split", "paired", "colocated"),
    "backend": ("mooncake", "nixl"),
    "ranks": tuple(RANKS),
    "steps": ("exact", "padded"),  # padded steps overlap, as on a GPU
    "tier": (False, True),
    "adapters": (False, True),
    "images": (False, True),
    "schema": (False, True),
    "protocol": ("chat", "responses", "messages"),
}


class Combination(NamedTuple("Features", [(name, object) for name in FEATURES])):
    def __str__(self):
        unusual = [(name, value) for name, value in self.items if value != FEATURES[name][0]]
        words = [name if value is True else f"{name}={value}" for name, value in unusual if name != "family"]
        return ",".join([self.family, *words])

    @property
    def items(self):
        return list(zip(FEATURES, self, strict=True))

    @property
    def pairs(self):
        """Without those of a setting that does nothing here."""
        idle = {"verify": self.draft is None, "backend": self.topology != "split"}
        return {
            pair
            for pair in itertools.combinations(self.items, 2)
            if not any(idle.get(name) for name, _ in pair) or _is_idle(pair)
        }

    def manifest(self, model="/model", draft="/draft"):
        """`draft` is None if the checkpoint has its own."""
        at_load = self.weights.removeprefix("load_") if self.weights.startswith("load_") else None
        has_checkpoint = self.draft in ("dspark", "eagle3", "dflash")
        speculative = {"method": self.draft, "verify": self.verify, "blockSize": 3}
        own = {"parallelism": RANKS[self.ranks], "kvCacheTokens": 4096}
        prefill = {} if self.topology == "colocated" else own
        if self.ranks in PREFILL_RANKS:
            prefill = prefill | {"parallelism": PREFILL_RANKS[self.ranks]}
        spec = {
            "model": {
                "uri": str(model),
                "architecture": self.family,
                "servedName": NAME,
                "maxContext": 1024,
                "quantization": at_load,
                "adapters": [{"name": "adapter", "uri": "/adapter"}] * self.adapters,
                "adapterMemory": "1Mi",
            },
            "device": "cpu",
            "topology": self.topology,
            "transfer": {"backend": self.backend},
            "kvCache": {
                "dtype": None if self.cache == "auto" else self.cache,
                "hostMemory": "64Mi" if self.tier else None,
            },
            "speculative": self.draft and speculative | {"draft": draft if has_checkpoint else None},
            "prefill": prefill | {"maxBatchTokens": 56},
            "decode": own | ({} if self.topology == "colocated" else {"maxBatchTokens": 16}),
            "rollout": {"drainSeconds": 0},
        }
        header = {"apiVersion": "pdserve.dev/v1alpha1", "kind": "PDDeployment", "metadata": {"name": NAME}}
        return header | {"spec": spec}


def refusals(combination):
    """Returns the rules that it breaks. A text model refuses images only when a request has one."""
    lacks_tower = combination.images and combination.family not in TOWERS
    unseen = {name: FEATURES[name][0] for name in ("steps", "images", "schema", "protocol")}
    return _broken_rules(combination._replace(**unseen)) + ["text-only"] * lacks_tower


@functools.cache
def _broken_rules(combination):
    try:
        admit(combination.manifest())
    except ManifestError as error:
        return [each.rule for each in error.violations]
    return []


def _is_idle(pair):
    idle = {"verify": [("draft", None)], "backend": [("topology", "paired"), ("topology", "colocated")]}
    return any(other in idle.get(name, ()) for (name, _), other in itertools.permutations(pair))


def every_pair():
    settings = [[(name, value) for value in values] for name, values in FEATURES.items()]
    return [pair for two in itertools.combinations(settings, 2) for pair in itertools.product(*two)]


def plainest_with(pair):
    """Returns the combinations that have the pair, and all else as plain as lets it count."""
    plain = Combination(*(values[0] for values in FEATURES.values()))._replace(**dict(pair))
    families = [plain.family] if "family" in dict(pair) else FEATURES["family"]
    drafts = [plain.draft] if "draft" in dict(pair) else FEATURES["draft"]
    found = (plain._replace(family=family, draft=draft) for draft in drafts for family in families)
    return [each for each in found if pair in each.pairs]


def covering(seed=SEED):
    """Yields admitted combinations until each pair has met, or no combination that has it is admitted."""
    draw, pairs = random.Random(seed), every_pair()
    draw.shuffle(pairs)
    unmet = set(pairs)

    def best(candidates):
        by_gain = sorted(candidates, key=lambda each: (-len(each.pairs & unmet), draw.random()))
        return next((each for each in by_gain if not refusals(each)), None)

    for pair in pairs:
        if pair in unmet and (found := best(plainest_with(pair))):
            for name in draw.sample(sorted(FEATURES.keys() - dict(pair)), len(FEATURES) - 2):
                changed = (found._replace(**{name: value}) for value in FEATURES[name])
                found = best(each for each in changed if pair in each.pairs)
            unmet -= found.pairs
            yield found
