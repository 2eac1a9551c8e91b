"""Reads the tokenizer and chat template, which a worker hands to routers. It sees only ids itself."""

import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

from pdserve_api.chat_template import read_given_template
from pdserve_api.wire import TokenizerFiles
from pdserve_worker.checkpoint.chat_files import chat_architecture, read_chat_template
from pdserve_worker.checkpoint.generation_config import read_generation_config
from pdserve_worker.checkpoint.tokenizer import load_tokenizer


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    loaded = load_tokenizer(folder)
    defaults, eos_token_ids = read_generation_config(folder, loaded)
    files = TokenizerFiles(
        fingerprint="",
        tokenizer_json=loaded.text,
        chat_template=read_chat_template(folder),
        special_tokens=loaded.special_tokens,
        eos_token_ids=eos_token_ids,
        architecture=chat_architecture(folder),
        generation_defaults=defaults,
    )
    return _with_fingerprint(files)


def with_template(files: TokenizerFiles, given: str | None) -> TokenizerFiles:
    """Returns the files with the manifest's chat template, if it has one."""
    if given is None:
        return files
    source = read_given_template(given, Path.cwd())  # on a cluster, that is the model's volume
    return _with_fingerprint(msgspec.structs.replace(files, chat_template=source, overrides_format=True))


def _with_fingerprint(files: TokenizerFiles) -> TokenizerFiles:
    fingerprint = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(files, order="sorted"))
    return msgspec.structs.replace(files, fingerprint=fingerprint)


def read_tokenizer_files_meanwhile(folder: Path) -> Callable[[], TokenizerFiles]:
    """Reads them in another process, since the library holds the interpreter for most of a second."""
    command, thread = [sys.executable, "-P", "-m", __name__, str(folder)], ThreadPoolExecutor(1, "tokenizer")
    running = thread.submit(lambda: subprocess.run(command, capture_output=True, check=False))
    thread.shutdown(wait=False)

    def result() -> TokenizerFiles:
        if (ended := running.result()).returncode:
            return read_tokenizer_files(folder)  # which raises the error here
        return msgspec.msgpack.decode(ended.stdout, type=TokenizerFiles)

    return result


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.msgpack.encode(read_tokenizer_files(Path(sys.argv[1]))))
