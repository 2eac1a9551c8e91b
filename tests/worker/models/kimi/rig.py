from pdserve_api.launch import Speculation
from pdserve_tools.tiny import tiny_config

KIMI = {"architecture": "kimi_k3"}
GREEDY, SAMPLED = {"temperature": 0, "seed": 1}, {"temperature": 0.9, "top_p": 0.95, "seed": 2}


def dspark(folder, **settings):
    return Speculation(method="dspark", draft=str(folder / "draft"), **settings)


def delta_config(**changes):
    return tiny_config("kimi_k3")["text_config"]["linear_attn_config"] | changes
