"""Tokenizers of single bytes, with a family's own markers."""

import itertools
import string
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPACE = "Ġ"  # as byte-level tokenizers spell it


@dataclass(frozen=True)
class Vocabulary:
    special: tuple[str, ...]  # the first three begin a text, end a turn and pad
    visible: tuple[str, ...] = ()  # single tokens that decode as text
    chat_template: str | None = None

    def tokenizer(self, size: int, *, words: bool = False, last: tuple[str, ...] = ()) -> Tokenizer:
        """Markers, then bytes, then as many reserved tokens, or else words, as fill `size`, then `last`."""
        tokens = [*self.special, *self.visible, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        size -= len(last)
        assert len(tokens) <= size, f"vocab_size must be at least {len(tokens) + len(last)}"
        if words:
            spellings = itertools.product(_SPACE, *[string.ascii_lowercase] * 4)
            tokens += map("".join, itertools.islice(spellings, size - len(tokens)))
        reserved = [f"<|reserved_{index}|>" for index in range(len(tokens), size)] + list(last)
        tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens + reserved)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([*self.special, *reserved])
        tokenizer.add_tokens(list(self.visible))
        return tokenizer

    def settings(self) -> dict[str, str]:
        """The content of tokenizer_config.json."""
        named = dict(zip(("bos_token", "eos_token", "pad_token"), self.special, strict=False))
        template = {"chat_template": self.chat_template} if self.chat_template else {}
        return {"tokenizer_class": "PreTrainedTokenizerFast"} | named | template


LLAMA = Vocabulary(
    (
        "<|begin_of_text|>",
        "<|eot_id|>",
        "<|finetune_right_pad_id|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
    ),
    chat_template=(
        "{{ bos_token }}{% for message in messages %}"
        "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
        "{{ message.content }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
)
QWEN = Vocabulary(
    ("<|im_start|>", "<|im_end|>", "<|endoftext|>"),
    chat_template=(
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
)
DEEPSEEK = Vocabulary(
    ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"),  # noqa: RUF001
    ("<｜System｜>", "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"),  # noqa: RUF001
)
