"""Reads YAML and JSON within limits, whatever editor or shell wrote them."""

import re
from pathlib import Path
from typing import Any

import yaml

from pdserve_api.errors import UserError
from pdserve_api.files import read_text

MAX_BYTES = 2**20
MAX_VALUES = 20_000  # with every alias expanded
MAX_DEPTH = 64

_FOREIGN_LINE = re.compile(r"^ *(```|//|/\*)", re.MULTILINE)


def read_documents(path: Path) -> list[Any]:
    return parse_documents(read_text(path, MAX_BYTES), str(path))


def parse_documents(text: str, source: str) -> list[Any]:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON is YAML, except that it may be indented with tabs
    try:
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "YAML allows no tab here; use spaces"
        elif foreign := _FOREIGN_LINE.search(text):
            line = text.count("\n", 0, foreign.start()) + 1
            what = "a Markdown fence" if foreign[1] == "```" else "a comment, which must start with #"
            problem += f"; line {line} is {what}"
        elif (offset := text.find("\N{NO-BREAK SPACE}")) >= 0:  # invisible, and common in pasted text
            line = text.count("\n", 0, offset) + 1
            problem += f"; line {line} has a no-break space, which YAML does not take for a space"
        raise UserError(f"{source}{place}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{source}, line {line}: a control character; save the file as UTF-8 text") from None


def _yaml_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Parses YAML and checks the limits as it reads, so that nothing is ever expanded beyond them."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = 0
        self._depth = 0
        self._sizes: dict[yaml.Node, int] = {}  # of the nodes that are complete

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if self._depth >= MAX_DEPTH:
            raise _yaml_error(f"nested more than {MAX_DEPTH} levels deep", event.start_mark)
        values_before = self._values
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1
            self._sizes[node] = self._values - values_before
            if isinstance(node, yaml.MappingNode):
                _refuse_duplicate_keys(node)
        elif node in self._sizes:
            self._values += self._sizes[node]
        else:
            raise _yaml_error("an alias refers to the value that holds it", event.start_mark)
        if self._values > MAX_VALUES:
            raise _yaml_error(f"more than {MAX_VALUES:,} values, counting those of aliases", event.start_mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag == "tag:yaml.org,2002:timestamp":  # as in Kubernetes, a date stays text
            return node.value
        try:
            value = super().construct_object(node, deep)
            if isinstance(value, str):  # JSON escapes some characters as surrogate pairs
                return value.encode("utf-16", "surrogatepass").decode("utf-16")
        except (ValueError, LookupError):
            raise _yaml_error(f"not a valid {node.tag.rpartition(':')[2]}", node.start_mark) from None
        return value


def _refuse_duplicate_keys(mapping: yaml.MappingNode) -> None:
    first_lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _yaml_error(
                "a key must be plain text; is this a template not yet filled in?", key.start_mark
            )
        if key.value in first_lines:
            raise _yaml_error(
                f"{key.value!r} is already set on line {first_lines[key.value]}", key.start_mark
            )
        first_lines[key.value] = key.start_mark.line + 1
