"""`python -m benchmarks.logprob_error`: how far each server's logprobs are from transformers' in float32.

Each server answers greedily, and is judged on its own tokens.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.servers import LlamaServer, PdServe, Server, running, write_gguf
from pdserve_api.prompts import Prompt
from pdserve_cli.bench.prompts import read_prompts
from pdserve_cli.endpoint import Endpoint

_TOKENS = 32


def _answer(endpoint: Endpoint, prompt: Prompt) -> tuple[list[int], list[float]]:
    body = prompt.body | {"temperature": 0, "max_tokens": _TOKENS}
    body |= {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    with endpoint.request("/v1/chat/completions", body) as response:
        (choice,) = json.load(response)["choices"]
    entries = choice["logprobs"]["content"]
    tokens = choice.get("token_ids") or [entry["id"] for entry in entries]  # llama.cpp has the latter
    return tokens[: len(entries)], [entry["logprob"] for entry in entries]


@torch.inference_mode()
def _compare(servers: list[Server], checkpoint: str, prompts: list[Prompt]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    oracle = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for server in servers:
        with running(server) as process:
            answers = [_answer(Endpoint(process.url), prompt) for prompt in prompts]
        errors, agreed = [], 0
        for prompt, (tokens, logprobs) in zip(prompts, answers, strict=True):
            ids = tokenizer.apply_chat_template(
                prompt.messages,
                tools=[*prompt.tools] if prompt.tools else None,
                add_generation_prompt=True,
                return_dict=False,
            )
            logits = oracle(torch.tensor([[*ids, *tokens[:-1]]]), logits_to_keep=len(tokens)).logits[0]
            exact = logits.double().log_softmax(-1)[range(len(tokens)), tokens]
            errors.append((torch.tensor(logprobs) - exact).abs())
            agreed += int((logits.argmax(-1) == torch.tensor(tokens)).sum())
        error = torch.cat(errors)
        print(
            f"{server.name}: mean error {error.mean():.4f}, p99 {error.quantile(0.99):.4f}, "
            f"and {agreed / len(error):.1%} of {len(error)} tokens are float32's choice"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, default=Path(__file__).parents[1] / "examples/smollm2.yaml")
    parser.add_argument("--prompts", type=Path, help="as for `pdserve bench`")
    parser.add_argument("--llama-server", type=Path, metavar="BINARY")
    arguments = parser.parse_args()
    ours = [PdServe(arguments.manifest, variant, []) for variant in ("shipped", "int8")]
    checkpoint, servers = ours[0].checkpoints.model, list[Server](ours)
    with tempfile.TemporaryDirectory() as scratch:
        for kind in ("BF16", "Q8_0") if arguments.llama_server else ():
            servers.append(
                LlamaServer(arguments.llama_server, write_gguf(checkpoint, Path(scratch), kind), 2)
            )
        _compare(servers, checkpoint, read_prompts(arguments.prompts))


if __name__ == "__main__":
    main()
