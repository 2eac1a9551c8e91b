"""Types as applications declare them. CI reads them with its pydantic, and `run_gateways.py` with others."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import UUID4, BaseModel, Field, SecretStr, create_model


class Colour(str, enum.Enum):  # noqa: UP042 - as older code has it
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    barks: bool = True


class Tree(BaseModel):
    leaf: bool
    left: "Tree | None" = None


class Number(BaseModel):
    op: Literal["number"] = "number"


class Negation(BaseModel):
    op: Literal["not"] = "not"
    inner: "Annotated[Number | Negation, Field(discriminator='op')]"


class Point(NamedTuple):
    x: int
    y: bool


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Short = Annotated[str, Field(min_length=1, max_length=3)]

_FIELDS = {
    "Plain": {"text": str, "flag": bool, "count": int, "nothing": type(None)},
    "Optionals": {"text": (Short | None, None), "count": (int, 3), "cat": (Cat | None, None)},
    "Unions": {"either": int | Short, "pet": Cat | Dog, "many": list[bool] | None},
    "Tagged": {"pet": Pet, "pets": Annotated[list[Pet], Field(max_length=2)], "maybe": (Pet | None, None)},
    "Expression": {"value": Annotated[Number | Negation, Field(discriminator="op")]},
    "Enums": {"colour": (Colour, Colour.RED), "level": Literal[1, "two", None], "one": Literal["only"]},
    "Described": {
        "cat": Annotated[Cat, Field(description="The cat", deprecated=True, examples=[{"lives": 1}])]
    },
    "Dates": {"day": datetime.date, "at": datetime.datetime, "time": datetime.time},
    "Formats": {"id": uuid.UUID, "id4": UUID4, "host": ipaddress.IPv4Address, "six": ipaddress.IPv6Address},
    "Annotations": {"path": pathlib.Path, "secret": SecretStr, "data": bytes},
    "Money": {"amount": decimal.Decimal},
    "Bounds": {
        "step": Annotated[int, Field(gt=-5, le=20, multiple_of=5)],
        "share": Annotated[float, Field(ge=0, le=1)],
        "code": Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{2}$")],
    },
    "Tuples": {"pair": tuple[int, Short], "rest": tuple[bool, ...], "point": Point},
    "Maps": {"free": dict[str, bool], "listed": dict[Colour, bool], "short": dict[Short, bool]},
    "Anything": {"value": Any, "extra": dict[str, Any]},
    "Nothing": {},
}
SHAPES = {"Tree": Tree} | {
    name: create_model(
        name, **{key: each if type(each) is tuple else (each, ...) for key, each in fields.items()}
    )
    for name, fields in _FIELDS.items()
}
