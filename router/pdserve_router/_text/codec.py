"""One model's tokenizer and chat template."""

import re

from tokenizers import Tokenizer, normalizers

from pdserve_api._wire import TokenizerFiles
from pdserve_router._errors import ApiError
from pdserve_router._text.template import ChatMessage, ChatTemplate
from pdserve_router._text.vocabulary import Vocabulary

# Special tokens are matched before the text is normalised. So this mark, put inside one and removed by
# the normaliser, makes it plain text. It consists of noncharacters, which real text does not hold.
_MARK = "\ufdd0\ufdef\ufdd0"


class Codec:
    """The `encode` methods may run in any thread, and release the interpreter while they tokenise."""

    def __init__(self, files: TokenizerFiles) -> None:
        tokenizer = Tokenizer.from_str(files.tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_MARK, ""), *own])
        specials = [added.content for added in tokenizer.get_added_tokens_decoder().values() if added.special]
        self._tokenizer = tokenizer
        self._special_token = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._template = ChatTemplate(files.chat_template, files.special_tokens)
        self.vocabulary = Vocabulary(tokenizer)
        self.eos_token_ids = files.eos_token_ids

    def encode_text(self, text: str, most_tokens: int) -> list[int]:
        self._refuse_hopeless(len(text), most_tokens)
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=True)[0].ids

    def encode_chat(self, messages: list[ChatMessage], most_tokens: int) -> list[int]:
        """Only the template writes special tokens, so a message cannot end its turn or forge another."""
        self._refuse_hopeless(sum(len(text) for each in messages for text in each.values()), most_tokens)
        plain = [{key: self._as_plain_text(text) for key, text in each.items()} for each in messages]
        prompt = self._template.render(plain)
        return self._tokenizer.encode_batch_fast([prompt], add_special_tokens=False)[0].ids

    def _as_plain_text(self, text: str) -> str:
        return self._special_token.sub(lambda match: match[0][0] + _MARK + match[0][1:], text)

    def _refuse_hopeless(self, characters: int, most_tokens: int) -> None:
        """Spares the seconds that it takes to tokenise megabytes."""
        if characters > most_tokens * self._longest_token:
            raise ApiError(
                f"the prompt has {characters} characters, which cannot fit the limit of {most_tokens} tokens",
                code="context_length_exceeded",
            )
