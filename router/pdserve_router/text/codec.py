"""Tokenises prompts and chats for one model."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, normalizers

from pdserve_api.families import DEEPSEEK_V4_PREVIEW
from pdserve_api.image_processors import ImageSpan
from pdserve_api.wire import TokenizerFiles
from pdserve_router.errors import ApiError, ContextOverflowError
from pdserve_router.text.chat import Chat
from pdserve_router.text.continuation import render_open
from pdserve_router.text.formats.deepseek import DeepseekV4, DeepseekV4Preview, DeepseekV41
from pdserve_router.text.formats.deepseek_v32 import DeepseekV32
from pdserve_router.text.formats.kimi import KimiK3
from pdserve_router.text.images import Pictures
from pdserve_router.text.in_place import keeps_system_in_place, render_in_place
from pdserve_router.text.layout import ChatFormat, Layout
from pdserve_router.text.memo import Shelf
from pdserve_router.text.pieces import PIECE_CHARACTERS, encode_pieces
from pdserve_router.text.template import TemplateFormat
from pdserve_router.text.tools import checked
from pdserve_router.text.vocabulary import Vocabulary

# Special tokens are matched before the text is normalised. So this mark, put inside one and removed by
# the normaliser, makes it plain text. It consists of noncharacters, which real text does not hold.
_MARK = "\ufdd0\ufdef\ufdd0"
_MAX_MARKS = 2**18  # in one text; each takes some 200 bytes while it is put in

MAX_COUNTED_TOKENS = 2**20  # or the context, if that is longer

_BUILT_IN_FORMATS: dict[str, ChatFormat] = {
    "deepseek_v4": DeepseekV4(),
    DEEPSEEK_V4_PREVIEW: DeepseekV4Preview(),
    "deepseek_v41": DeepseekV41(),
    "kimi_k3": KimiK3(),
}


class Prompt(NamedTuple):
    """A tokenised chat, with the layout of its reply."""

    tokens: list[int]
    layout: Layout  # for the grammar and the `Detokenizer`
    images: Sequence[ImageSpan] = ()


class Codec:
    """Holds one model's tokenizer and chat format.

    Its methods may run in any thread, and release the interpreter while they tokenise.
    """

    def __init__(self, files: TokenizerFiles) -> None:
        tokenizer = _load(files)
        # For text without marks, where matching added tokens before normalising would change the ids.
        self._unmarked = _load(files) if _pads_markers(tokenizer) else tokenizer
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_MARK, ""), *own])
        built_in = None if files.overrides_format else _BUILT_IN_FORMATS.get(files.architecture)
        if files.architecture == "deepseek_v32" and not files.chat_template:  # V3.2-Exp has a template
            built_in = DeepseekV32()
        self._format = built_in or TemplateFormat(files)
        self._keeps_system = keeps_system_in_place(self._format)
        self.vocabulary = Vocabulary(tokenizer)
        self._marker = _marker_openings(tokenizer, None if built_in else self.vocabulary.controls.ids.keys())
        self._tokenizer = tokenizer
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._ids: dict[int, int] = {}
        self.files = files

    def encode_text(
        self, text: str, max_length: int, add_special_tokens: bool = True, shelf: Shelf | None = None
    ) -> list[int]:
        self._refuse_if_too_long(len(text), max_length)
        return self._tokens(self._unmarked, [text], max_length, shelf, add_special_tokens=add_special_tokens)

    def encode_marker(self, marker: str) -> list[int]:
        return self._tokens(self._unmarked, [marker], len(marker), None, add_special_tokens=False)

    def encode_chat(self, chat: Chat, max_length: int, shelf: Shelf | None = None) -> list[int]:
        return self.prepare_chat(chat, max_length, shelf).tokens

    def prepare_chat(
        self, chat: Chat, max_length: int, shelf: Shelf | None = None, pictures: Pictures | None = None
    ) -> Prompt:
        """Only the format writes markers, so a message cannot end its turn or forge another."""
        self._refuse_if_too_long(chat.characters, max_length)
        render = partial(render_in_place, self._format, escape=self._escape, keeps_system=self._keeps_system)
        chat = checked(chat)
        segments, layout = render_open(render, chat) if chat.continues else render(chat)
        if pictures:
            pictures.check_length(max_length)
            segments = pictures.write(segments, chat.images)
        marks = sum(segment.count(_MARK) for segment in segments)
        self._refuse_if_too_long(sum(map(len, segments)) - len(_MARK) * marks, max_length)
        tokenizer = self._tokenizer if marks else self._unmarked
        tokens = self._tokens(tokenizer, segments, max_length, shelf, add_special_tokens=False)
        tokens, images = pictures.expand(tokens, chat.images) if pictures else (tokens, [])
        return Prompt(tokens, layout, images)

    def _tokens(
        self,
        tokenizer: Tokenizer,
        texts: list[str],
        max_length: int,
        shelf: Shelf | None,
        *,
        add_special_tokens: bool,
    ) -> list[int]:
        tokens, most = list[int](), max(max_length, MAX_COUNTED_TOKENS)
        is_kept = sum(map(len, texts)) > PIECE_CHARACTERS
        shelf = (
            shelf.within(f"{self.files.fingerprint} {tokenizer is self._unmarked}")
            if shelf and is_kept
            else None
        )
        for text in texts:
            for ids in encode_pieces(
                tokenizer, text, add_special_tokens=add_special_tokens, known_ids=self._ids, shelf=shelf
            ):
                tokens += ids
                if len(tokens) > most:
                    raise ContextOverflowError(max_length, f"it has more than {most} tokens")
        return tokens

    def _escape(self, text: str) -> str:
        escaped, marks = self._marker.subn(lambda match: match[0] + _MARK, text, count=_MAX_MARKS + 1)
        if marks > _MAX_MARKS:
            raise ApiError(
                f"a message has more than {_MAX_MARKS} beginnings of special tokens", param="messages"
            )
        return escaped

    def _refuse_if_too_long(self, characters: int, max_length: int) -> None:
        """Spares the seconds that it takes to tokenise megabytes."""
        if characters > max_length * self._longest_token:
            raise ContextOverflowError(max_length, f"it has {characters} characters")


def _load(files: TokenizerFiles) -> Tokenizer:
    tokenizer = Tokenizer.from_str(files.tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _pads_markers(tokenizer: Tokenizer) -> bool:
    """Whether the normaliser adds text around an added token, as SentencePiece's leading space does."""
    if (normalizer := tokenizer.normalizer) is None:
        return False
    texts = (each.content for each in tokenizer.get_added_tokens_decoder().values() if each.normalized)
    return any(
        text in (normalized := normalizer.normalize_str(text)) and text != normalized for text in texts
    )


def _marker_openings(tokenizer: Tokenizer, only: Collection[str] | None) -> re.Pattern[str]:
    """Finds where a client's text would match an added token: any one, or `only` one of these."""
    added = tokenizer.get_added_tokens_decoder().values()
    markers = [each for each in added if only is None or each.content in only]
    # Many turn markers are not special tokens, and are matched after normalising unless changed.
    tokenizer.add_tokens(
        [
            AddedToken(
                each.content,
                single_word=each.single_word,
                lstrip=each.lstrip,
                rstrip=each.rstrip,
                special=each.special,
                normalized=False,
            )
            for each in markers
            if each.normalized
        ]
    )
    # There can be over a thousand, which would make a slow pattern. A mark too many does no harm.
    openings = {f"{re.escape(each.content[0])}(?={re.escape(each.content[1:4])})" for each in markers}
    return re.compile("|".join(sorted(openings)) or "(?!)")
