"""Runs an agent of the OpenAI Agents SDK, which finds the router through `OPENAI_BASE_URL`."""

import asyncio
import json
import sys

from agents import Agent, Runner, function_tool

called = []


@function_tool
def weather(city: str) -> str:
    called.append(["weather", city])
    return "sunny"


@function_tool
def clock(city: str) -> str:
    called.append(["clock", city])
    return "noon"


async def main(model, form):
    agent = Agent(name="guide", instructions=f"Agent {form}: be good.", model=model, tools=[weather, clock])
    if form == "streamed":
        result = Runner.run_streamed(agent, "What is it like in Oslo?")
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, "What is it like in Oslo?")
    cached = [reply.usage.input_tokens_details.cached_tokens for reply in result.raw_responses]
    print(json.dumps({"answer": result.final_output, "called": called, "cached": cached}))


asyncio.run(main(*sys.argv[1:]))
