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
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw

from benchmarks.gpu.checkpoints import write_checkpoint
from benchmarks.servers import PdServe, running
from pdserve_api.hub import fetch_checkpoint

_MANIFEST = Path(__file__).parents[1] / "examples" / "smolvlm.yaml"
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

    def open(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        return urllib.request.urlopen(
            urllib.request.Request(self._url + path, json.dumps(body).encode(), headers)
        )

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self.open(path, body) as response:
            return json.load(response)

    def first_token(self, picture: bytes) -> int:
        body = _chat(picture) | {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
        return int(self.post("/v1/chat/completions", body)["choices"][0]["token_ids"][0])

    def longest_pause(self, beside: Callable[[], object]) -> float:
        """Returns a stream's longest wait for a token while `beside` runs."""
        body = {"prompt": [5], "max_tokens": 6000, "ignore_eos": True, "stream": True, "logprobs": 0}
        times, neighbour = list[float](), threading.Thread(target=beside)
        with self.open("/v1/completions", body) as lines:
            for count, _ in enumerate(line for line in lines if line.startswith(b"data: {")):
                if count == 16:
                    neighbour.start()
                if count >= 16:
                    times.append(time.perf_counter())
                    if not neighbour.is_alive():
                        break
        neighbour.join()
        return max(later - earlier for earlier, later in itertools.pairwise(times))


def _chat(picture: bytes) -> dict[str, Any]:
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    question = {"type": "text", "text": "What colour is the circle?"}
    return {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}
        ]
    }


def _transformers(folder: str, device: str) -> Callable[[bytes, list[int]], int]:
    """It gets the prompt's tokens for free. A CPU is faster in float32."""
    library: Any = transformers
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = library.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
    has_torchvision = library.utils.is_torchvision_available()
    kind = library.Idefics3ImageProcessor if has_torchvision else library.Idefics3ImageProcessorPil
    processor = kind.from_pretrained(folder)
    print(f"transformers {library.__version__} with {kind.__name__}, in {dtype}")

    @torch.inference_mode()
    def first_token(picture: bytes, tokens: list[int]) -> int:
        inputs = processor([[Image.open(io.BytesIO(picture))]], return_tensors="pt").to(device)
        return int(model(torch.tensor([tokens], device=device), **inputs, logits_to_keep=1).logits.argmax())

    return first_token


def _timed(run: Callable[..., int], *arguments: object) -> tuple[float, int]:
    started = time.perf_counter()
    token = run(*arguments)
    return time.perf_counter() - started, token


def _report(what: str, ours: list[float], other: str, theirs: list[float]) -> None:
    first, second = (1000 * statistics.median(each) for each in (ours, theirs))
    print(f"{what}: {first:,.1f} ms; {other}: {second:,.1f} ms; ratio {first / second:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--random", type=Path, metavar="DIR")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="of which the median is reported")
    options = parser.parse_args()
    overrides = [f"device={options.device}", "model.dtype=bfloat16"]
    overrides += [f"model.uri={write_random(options.random.absolute())}"] if options.random else []
    server = PdServe(_MANIFEST, "colocated", [*overrides, "decode.kvCacheTokens=32768"])
    folder, seeds = str(fetch_checkpoint(server.spec.model.uri)), itertools.count()
    loading = ThreadPoolExecutor(1).submit(_transformers, folder, options.device)
    with running(server) as served:
        theirs = loading.result()
        client, pairs = _Client(served.url), []
        tokens = client.post("/tokenize", _chat(screenshot(0)))["tokens"]
        for _ in range(options.rounds + (options.device == "cuda")):  # a GPU's first round loads kernels
            picture = screenshot(next(seeds))
            pairs.append((_timed(client.first_token, picture), _timed(theirs, picture, tokens)))
        pairs = pairs[-options.rounds :]
        print(
            f"{len(tokens)} tokens; equal first tokens: {sum(a[1] == b[1] for a, b in pairs)} of {len(pairs)}"
        )
        _report("first token", [a[0] for a, _ in pairs], "transformers", [b[0] for _, b in pairs])
        beside_image, beside_text = [], []
        for seed in itertools.islice(seeds, options.rounds):
            text = {"prompt": random.Random(seed).choices(range(300, 9000), k=len(tokens)), "max_tokens": 1}
            beside_image.append(client.longest_pause(partial(client.first_token, screenshot(seed))))
            beside_text.append(client.longest_pause(partial(client.post, "/v1/completions", text)))
        _report("longest pause beside the image", beside_image, "beside text", beside_text)


if __name__ == "__main__":
    main()
