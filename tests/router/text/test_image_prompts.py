import pytest

from pdserve_api import image_processors
from pdserve_api.chat_template import ChatTemplate
from pdserve_api.wire import TokenizerFiles
from pdserve_router.text.chat import Chat, Image, ToolCall, Turn
from pdserve_router.text.images import ImageFile, Pictures
from pdserve_router.text.template import TemplateFormat
from pdserve_router.text.tools import checked
from tests.router import models

SIZES = {"token_id": 0, "patch": 16, "merge": 2}
PROCESSORS = {
    "qwen3_5_think": image_processors.Qwen35(**SIZES, least_pixels=1, most_pixels=9999),
    "gemma3": image_processors.Gemma3(**SIZES, side=64),
    "gemma4": image_processors.Gemma4(**SIZES, most_tokens=9),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_published_template_places_images(name):
    source, processor = models.published_template(name), PROCESSORS[name]
    files = TokenizerFiles(
        fingerprint="", tokenizer_json="", chat_template=source, special_tokens={}, eos_token_ids=[]
    )
    pictures = Pictures(processor, {"": ImageFile(b"", b"", (9, 9))})

    def prompt(*turns):
        chat = checked(Chat(list(turns)))
        return pictures.write(TemplateFormat(files).render(chat, str)[0], chat.images)[0]

    asking, written = Turn("user", [Image("", ""), "What?"]), processor.text(9, 9)
    parts = [{"type": "image"}, {"type": "text", "text": "What?"}]
    expected = ChatTemplate(source, {}).render([{"role": "user", "content": parts}])
    assert prompt(asking) == expected.replace(processor.placeholder, written)
    call, result = (
        Turn("assistant", [], tool_calls=[ToolCall("c", "look", "{}")]),
        Turn("tool", [Image("", "")]),
    )
    marker = written.join(processor.around)
    assert prompt(asking, call, result).count(marker) == 2
