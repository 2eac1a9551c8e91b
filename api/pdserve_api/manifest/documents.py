"""Reads YAML and JSON within limits, whatever editor or shell wrote them."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import yaml

from pdserve_api.errors import UserError

MAX_VALUES = 20_000  # in one deployment, with every alias expanded
MAX_FILE_VALUES = 200_000
MAX_DEPTH = 64

_FOREIGN_LINE = re.compile(r"^ *(```|//|/\*)", re.MULTILINE)
_NEXT_JSON_OBJECT = re.compile(r"(?<=\})(\s*\n)(?=\{)")
# As in Kubernetes, a date, `=` and `<<` stay text.
_TEXT_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("timestamp", "value", "merge")}


def parse_documents(text: str, source: str) -> list[Any]:
    with parsing(text, source) as loader:
        return [loader.value(node) for node in loader.documents()]


@contextlib.contextmanager
def parsing(text: str, source: str) -> Iterator["Loader"]:
    """Yields a loader, and turns its errors into messages that name the line."""
    if text.lstrip().startswith("{"):  # JSON is YAML, except for its tabs and its way to join documents
        text = _NEXT_JSON_OBJECT.sub(r"\1--- ", text.replace("\t", " "))
    try:
        yield Loader(text)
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


class Loader(yaml.SafeLoader):
    """Parses YAML into nodes, and builds the values of chosen ones. Nothing is expanded beyond the limits."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._parsed = self._expanded = 0
        self._checked: set[yaml.Node] = set()

    def documents(self) -> Iterator[yaml.Node]:
        while self.check_node() and (node := self.get_node()):
            yield node

    def value(self, root: yaml.Node) -> Any:
        self._check(root, (), min(self._expanded + MAX_VALUES, MAX_FILE_VALUES))
        return self.construct_document(root)

    def _check(self, node: yaml.Node, holders: tuple[yaml.Node, ...], limit: int) -> None:
        self._expanded += 1
        if self._expanded > limit:
            most = MAX_FILE_VALUES if limit == MAX_FILE_VALUES else MAX_VALUES
            raise _yaml_error(f"more than {most:,} values, counting those of aliases", node.start_mark)
        if node in holders:
            raise _yaml_error("an alias refers to the value that holds it", node.start_mark)
        if len(holders) >= MAX_DEPTH:
            raise _yaml_error(f"nested more than {MAX_DEPTH} levels deep", node.start_mark)
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            if node not in self._checked:  # building a value copies the keys of `<<` into its node
                _refuse_duplicate_keys(node)
                self._checked.add(node)
            children = [child for pair in node.value for child in pair]
        for child in children:
            self._check(child, (*holders, node), limit)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if self._depth >= MAX_DEPTH:
            raise _yaml_error(f"nested more than {MAX_DEPTH} levels deep", event.start_mark)
        self._parsed += 1
        if self._parsed > MAX_FILE_VALUES:
            raise _yaml_error(f"more than {MAX_FILE_VALUES:,} values", event.start_mark)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # a template's loop may define an anchor again
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag in _TEXT_TAGS and isinstance(node, yaml.ScalarNode):
            return node.value
        try:
            value = super().construct_object(node, deep)
            if isinstance(value, str):  # JSON escapes some characters as surrogate pairs
                return value.encode("utf-16", "surrogatepass").decode("utf-16")
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:  # as kubectl sends it
                return int(value)
        except (ValueError, LookupError):
            raise _yaml_error(f"not a valid {node.tag.rpartition(':')[2]}", node.start_mark) from None
        return value


# Helm writes a million as 1e+06, which PyYAML alone takes for text.
Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d[eE][+-]\d+$"), list("123456789"))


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
