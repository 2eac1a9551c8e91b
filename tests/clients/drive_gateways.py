"""Drives a router with LiteLLM and LangChain. It runs in their environment: `drive_gateways.py URL MODEL`."""

import json
import sys
import warnings

import jsonschema
import litellm
import openai
from langchain_core import exceptions
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import create_model
from shapes import SHAPES

URL, MODEL = sys.argv[1:]
HELLO = [{"role": "user", "content": "hello"}]
TOO_LONG = [[{"role": "user", "content": "a" * length}] for length in (20_000, 2_000_000)]

litellm.telemetry, litellm.suppress_debug_info = False, True
warnings.simplefilter("ignore")
chat = ChatOpenAI(base_url=URL, api_key="unused", model=MODEL, max_retries=0)


def complete(messages, provider="openai", **options):
    return litellm.completion(f"{provider}/{MODEL}", messages, api_base=URL, api_key="unused", **options)


def litellm_tools(shape, strict, choice, stream):
    schema = shape.model_json_schema()
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}]
    choice = {"type": "function", "function": {"name": "f"}} if choice == "named" else choice
    reply = complete(HELLO, tools=tools, tool_choice=choice, stream=stream)
    message = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
    calls = message.tool_calls or []
    assert calls or choice in ("auto", "none")
    for call in calls:
        jsonschema.validate(json.loads(call.function.arguments), schema)
    results = [{"role": "tool", "tool_call_id": call.id, "name": "f", "content": "done"} for call in calls]
    for held in (message, message.model_dump()):
        complete([*HELLO, held, *(results or HELLO)], "hosted_vllm" if stream else "openai", tools=tools)


def litellm_format(shape):
    jsonschema.validate(
        json.loads(complete(HELLO, response_format=shape).choices[0].message.content),
        shape.model_json_schema(),
    )


def langchain_tools(shape, strict, choice, stream):
    choice = shape.__name__ if choice == "named" else choice
    model, asked = (
        chat.bind_tools([shape], strict=strict, tool_choice=choice),
        [HumanMessage("hello", id="m1")],
    )
    first, *rest = model.stream(asked) if stream else [model.invoke(asked)]
    message = sum(rest, first)
    assert not message.invalid_tool_calls
    assert message.tool_calls or choice in ("auto", "none")
    results = [ToolMessage("done", tool_call_id=call["id"]) for call in message.tool_calls]
    model.invoke([*asked, message, *(results or asked)])


def langchain_format(shape, method):
    schema = shape.model_json_schema()
    reply = chat.with_structured_output(schema, method=method, include_raw=True).invoke("hello")
    assert (reply["parsing_error"], type(reply["parsed"])) == (None, dict)


def overflow(call, error):
    for messages in TOO_LONG:
        try:
            call(messages)
        except error:
            continue
        raise AssertionError("it was answered")


def cases():
    for number, shape in enumerate(SHAPES.values()):
        # Older LangChain cannot name a class that refers to itself, so it gets one that holds such a class.
        named = create_model("Forest", tree=(shape, ...)) if shape.__name__ == "Tree" else shape
        for strict in (True, False):
            for place, choice in enumerate(("auto", "none", "required", "named")):
                stream = (number + place + strict) % 2 == 0
                yield litellm_tools, shape, strict, choice, stream
                yield langchain_tools, named, strict, choice, stream
        yield litellm_format, shape
        for method in ("json_schema", "function_calling", "json_mode"):
            yield langchain_format, named, method
    yield overflow, complete, litellm.ContextWindowExceededError
    yield overflow, chat.invoke, getattr(exceptions, "ContextOverflowError", openai.BadRequestError)


failures, count = [], 0
for check, *arguments in cases():
    count += 1
    try:
        check(*arguments)
    except Exception as error:
        failures.append(f"{check.__name__}{arguments}: {type(error).__name__}: {str(error)[:300]}")
print("\n".join([*failures, f"{len(failures)} of {count} cases failed"]))
sys.exit(bool(failures))
