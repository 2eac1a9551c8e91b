"""Provides the prompts of a load test: the user's, or a few built-in ones."""

from pathlib import Path

from pdserve_api import prompts
from pdserve_api.errors import UserError
from pdserve_api.prompts import Prompt

BUILT_IN = [
    "Explain how a refrigerator keeps food cold, in terms that a twelve-year-old would follow.",
    "A baker fills 14 trays with 18 rolls each and sells all but 27 of them. How many rolls does she "
    "sell? Show your steps.",
    "Write a Python function that returns the second largest distinct number in a list.",
    "Draft a polite message asking a neighbour to trim a hedge that hangs over the footpath.",
    "What are the main differences between a process and a thread, and when would you choose each?",
    "A train leaves at 9:40 and covers 210 kilometres at 84 kilometres an hour. When does it arrive?",
    "Write a SQL query that lists each customer's name with the total value of their orders, largest first.",
    "Tell a short story about a lighthouse keeper who receives a parcel meant for someone else.",
    "Suggest a three-day plan for a first visit to a mountain town, for someone who does not drive.",
    "Mara saves 12 dollars a week and already has 45. How many weeks until she can buy a bicycle for 189 "
    "dollars?",
    "Write a Python function that counts how often each word occurs in a sentence, ignoring case.",
    "Why do leaves change colour in autumn, and why do some trees stay green all year?",
    "Give five pieces of advice to someone about to review a colleague's code for the first time.",
    "A tank holds 600 litres and is two fifths full. A pump adds 15 litres a minute. How long until it "
    "is full?",
    "Write a shell command that finds the ten largest files under a folder, and explain each part.",
    "Compare renting and buying a home, with three arguments for each.",
]


def read_prompts(path: Path | None) -> list[Prompt]:
    if path is None:
        return [Prompt.of(text) for text in BUILT_IN]
    found = []
    for line, prompt in prompts.read_prompts(path):
        if all(isinstance(each.get("content"), str) for each in prompt.messages) and not prompt.text.strip():
            raise UserError(f"{path}, line {line}: the prompt is empty")
        found.append(prompt)
    if not found:
        raise UserError(f"{path} holds no prompt")
    return found
