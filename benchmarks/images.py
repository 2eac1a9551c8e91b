"""Times the first token for one image beside transformers, and the pause of a stream beside that image.

python -m benchmarks.images                              # SmolVLM-256M
python -m benchmarks.images --random DIR --device cuda   # its shapes, with random weights kept in DIR
"""

import argparse
import base64
import io
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import torch
import transformers
from PIL import Image, ImageDraw

from benchmarks.gpu.checkpoints import write_checkpoint
from benchmarks.servers import PdServe, running
from pdserve_api.hub import fetch_checkpoint

_MANIFEST = Path(__file__).parents[1] / "examples" / "smolvlm.yaml"
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_WARM_UPS = {"cpu": 1, "cuda": 3}  # rounds
_SMOLVLM = {
    "model_type": "idefics3",
    "dtype": "bfloat16",
    "image_token_id": 49_279,
    "scale_factor": 4,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
    "text_config": {
        "model_type": "llama",
        "vocab_size": 49_280,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "pad_token_id": 2,
    },
}
_PREPROCESSING = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 2048},
    "max_image_size": {"longest_edge": 512},
}

FirstToken = Callable[[bytes, list[int]], int]  # from a file and the prompt's tokens


def write_random(folder: Path) -> Path:
    if not (folder / "preprocessor_config.json").exists():
        write_checkpoint(_SMOLVLM, folder, images=True)
        (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSING))
    return folder


def screenshot(seed: int) -> bytes:
    """A PNG of 1280 x 720 pixels that no cache has seen."""
    draw, image = random.Random(seed), Image.new("RGB", (1280, 720), "white")
    pen = ImageDraw.Draw(image)
    for line in range(20):
        pen.text((20, 20 + 34 * line), f"Line {line}: {draw.getrandbits(96)}", "black", font_size=24)
    pen.ellipse((800, 160, 1200, 560), draw.choice(["red", "green", "blue"]))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class _Client:
    def __init__(self, url: str) -> None:
        self._url = url

    def request(self, path: str, body: dict[str, Any]) -> Request:
        return Request(self._url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return _send(self.request(path, body))

    def first_token(self, picture: bytes) -> int:
        body = _chat(picture) | {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
        return int(self.post(_CHAT, body)["choices"][0]["token_ids"][0])

    def pauses(self, path: str, prompt: dict[str, Any], least: int = 0) -> tuple[list[float], list[float]]:
        """Returns a stream's waits until another prompt has its first token, and more to make up `least`."""
        body = {"prompt": [5], "max_tokens": 6000, "ignore_eos": True, "stream": True, "logprobs": 0}
        beside = self.request(path, prompt | {"max_tokens": 1})
        times, neighbour, during = list[float](), None, 0
        with ThreadPoolExecutor(1) as thread, urlopen(self.request(_COMPLETIONS, body)) as lines:
            for count, _ in enumerate(line for line in lines if line.startswith(b"data: {")):
                if count == 16:
                    neighbour = thread.submit(_send, beside)
                if neighbour:
                    times.append(time.perf_counter())
                    if neighbour.done():
                        neighbour.result()
                        during = during or len(times) - 1
                        if len(times) > least:
                            break
        waits = [later - earlier for earlier, later in itertools.pairwise(times)]
        return waits[:during], waits[during:]


def _send(request: Request) -> Any:
    with urlopen(request) as response:
        return json.load(response)


def _chat(picture: bytes) -> dict[str, Any]:
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    question = {"type": "text", "text": "What colour is the circle?"}
    return {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}
        ]
    }


def _transformers(folder: str, device: str) -> dict[str, FirstToken]:
    """It gets the prompt's tokens for free, and needs no HTTP. A CPU is faster in float32."""
    library: Any = transformers
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = library.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
    has_torchvision = library.utils.is_torchvision_available()
    kind = library.Idefics3ImageProcessor if has_torchvision else library.Idefics3ImageProcessorPil
    processor = kind.from_pretrained(folder)
    print(f"transformers {library.__version__} with {kind.__name__}, in {dtype}")

    @torch.inference_mode()
    def first_token(picture: bytes, tokens: list[int], **options: str) -> int:
        inputs = processor([[Image.open(io.BytesIO(picture))]], return_tensors="pt", **options).to(device)
        return int(model(torch.tensor([tokens], device=device), **inputs, logits_to_keep=1).logits.argmax())

    ways: dict[str, FirstToken] = {"transformers": first_token}
    if has_torchvision and device == "cuda":
        ways["transformers, resizing on the GPU"] = partial(first_token, device=device)
    return ways


def _timed(run: Callable[..., int], *arguments: object) -> tuple[float, int]:
    started = time.perf_counter()
    token = run(*arguments)
    return time.perf_counter() - started, token


def _report(what: str, ours: Sequence[float], other: str, theirs: Sequence[float]) -> None:
    first, second = (1000 * statistics.median(each) for each in (ours, theirs))
    print(f"{what}: {first:,.1f} ms; {other}: {second:,.1f} ms; ratio {first / second:.2f}", flush=True)


def _first_tokens(client: _Client, others: dict[str, FirstToken], seeds: range, tokens: list[int]) -> None:
    """All start from the file, and take turns. Negative seeds only warm up."""
    rounds = []
    for seed in seeds:
        picture = screenshot(seed - seeds.start + 1)
        results = [_timed(client.first_token, picture)]
        results += [_timed(other, picture, tokens) for other in others.values()]
        rounds += [results] * (seed >= 0)
    ours, *rest = zip(*rounds, strict=True)
    for name, theirs in zip(others, rest, strict=True):
        _report("first token", [each[0] for each in ours], name, [each[0] for each in theirs])
        equal = sum(one[1] == other[1] for one, other in zip(ours, theirs, strict=True))
        print(f"  equal first tokens: {equal} of {len(ours)}")


def _pauses(client: _Client, seeds: range, tokens: int) -> None:
    """The longest of more waits is longer by chance alone, so text is also watched for as many tokens."""
    rounds = []
    for seed in seeds:
        image = _chat(screenshot(1000 + seed))
        text = {"prompt": random.Random(1000 + seed).choices(range(300, 9000), k=tokens)}
        beside_image, _ = client.pauses(_CHAT, image)
        beside_text, after = client.pauses(_COMPLETIONS, text, len(beside_image))
        rounds += [(beside_image, beside_text, beside_text + after)] * (seed >= 0)
    print(f"waits in the last round: {len(beside_image)} beside the image, {len(beside_text)} beside text")
    ours, *others = ([max(waits) for waits in each] for each in zip(*rounds, strict=True))
    for name, theirs in zip(("beside text", "beside text, over as many waits"), others, strict=True):
        _report("longest pause beside the image", ours, name, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--random", type=Path, metavar="DIR")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="of which the median is reported")
    parser.add_argument("--only-pauses", action="store_true")
    options = parser.parse_args()
    overrides = [f"device={options.device}", "model.dtype=bfloat16"]
    overrides += [f"model.uri={write_random(options.random.absolute())}"] if options.random else []
    server = PdServe(_MANIFEST, "colocated", [*overrides, "decode.kvCacheTokens=32768"])
    folder = str(fetch_checkpoint(server.spec.model.uri))
    loading = (
        None if options.only_pauses else ThreadPoolExecutor(1).submit(_transformers, folder, options.device)
    )
    with running(server) as served:
        client = _Client(served.url)
        tokens = client.post("/tokenize", _chat(screenshot(0)))["tokens"]
        print(f"{len(tokens)} tokens")
        warm_ups = _WARM_UPS[options.device]
        if loading:
            _first_tokens(client, loading.result(), range(-warm_ups, options.rounds), tokens)
        _pauses(client, range(1 - warm_ups, options.rounds), len(tokens))


if __name__ == "__main__":
    main()
