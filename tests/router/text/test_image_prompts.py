import deepseek_recipe as recipe
import pytest

from pdserve_api import image_processors
from pdserve_api.chat_template import ChatTemplate
from pdserve_api.wire import TokenizerFiles
from pdserve_router.text.chat import Chat, Image, ToolCall, Turn
from pdserve_router.text.formats.deepseek import DeepseekV41
from pdserve_router.text.images import ImageFile, Pictures
from pdserve_router.text.template import TemplateFormat
from pdserve_router.text.tools import checked
from tests.router import models
from tests.support.images import noise, part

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


def test_v41_places_and_counts_images_as_its_publisher_does():
    sizes = {"patch": 14, "merge": 3, "least_pixels": 295_936, "most_tokens": 1024}
    processor, image = image_processors.DeepseekV41(token_id=0, **sizes), part(noise(9, 9))
    text = {"type": "text", "text": "What?"}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": [image]},
        {"role": "user", "content": [text, image, image, text]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [image, text]},
    ]
    request = recipe.ChatCompletionRequest({"model": "DeepSeek-V4.1-Flash", "messages": messages})
    conversation = request.convert(recipe.ConversionOptions(default_thinking_mode=False)).conversation
    expected = recipe.DeepseekV41Encoding().render_conversation(conversation).prompt
    chat = checked(models.chat_of(messages))
    pictures = Pictures(processor, {each.name: ImageFile(b"", b"", (9, 9)) for each in chat.images})
    assert pictures.write(DeepseekV41().render(chat, str)[0], chat.images) == [
        expected.replace(recipe.SpecialToken.Image.default_str(), processor.placeholder)
    ]
    for size in [(9, 9), (100, 30), (1280, 720), (1170, 2532), (3000, 400), (4032, 3024)]:
        theirs = recipe.MultiModalData([recipe.ImageInfo(b"", *size)])
        assert processor.layout(*size).tokens == 1 + theirs.image_token_adjustment()
