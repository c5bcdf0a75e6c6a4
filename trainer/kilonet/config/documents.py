"""Reads users' YAML within size limits, and validates it with messages that name the line and key."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from kilonet.errors import InputError, suggestion
from kilonet.host.text import read_limited

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 200_000

KeyPath = tuple[str | int, ...]
Checked = TypeVar("Checked", bound=BaseModel)


@dataclass
class Document:
    """The values parsed from a YAML text, with the file and line of each key for error messages."""

    name: str
    content: Any
    origins: dict[KeyPath, str] = field(default_factory=dict)

    def error(self, path: Sequence[str | int], problem: str) -> InputError:
        """An InputError about the key at `path`, which names its file and line."""
        known = (tuple(path[:length]) for length in range(len(path), 0, -1))
        origin = next((self.origins[prefix] for prefix in known if prefix in self.origins), self.name)
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
        if isinstance(self.content, list) and path:
            key = re.sub(r"^\[(\d+)\]\.?", r"layer \1: ", key).rstrip(": ")
        return InputError(f"{origin}: {key}: {problem}" if key else f"{origin}: {problem}")

    def check(self, kind: type[Checked], values: Any, path: KeyPath = ()) -> Checked:
        """Validates `values`, which are at `path` in this document, as the pydantic model `kind`."""
        try:
            return kind.model_validate(values)
        except ValidationError as failure:
            # A misspelt key also leaves the right one missing, and the misspelling is the cause.
            first = min(failure.errors(), key=lambda error: error["type"] != "unknown_key")
            key_path = _written_part(values, first["loc"], missing=first["type"] == "missing")
            context = first.get("ctx", {})
            if first["type"] == "unknown_key":
                key_path += (context["key"],)
            elif first["type"] == "union_tag_invalid":
                key_path += ("name",)
            raise self.error(path + key_path, _explain(first["type"], first["msg"], first["input"], context)) from None


def _written_part(values: Any, location: KeyPath, missing: bool) -> KeyPath:
    """An error's key path as the user wrote it, without the names that pydantic adds for the members of unions."""
    path: list[str | int] = []
    for part in location:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and part in range(len(values))):
            values = values[part]  # type: ignore[index]
            path.append(part)
    return (*path, location[-1]) if missing else tuple(path)


def _explain(kind: str, message: str, value: Any, context: dict[str, Any]) -> str:
    """Rewords one of pydantic's errors for a user."""
    if kind == "missing":
        return "is required"
    if kind in ("model_type", "model_attributes_type", "union_tag_not_found"):
        message = "should be a mapping of keys to values, such as {name: ...}"
    if kind in ("literal_error", "union_tag_invalid"):
        word = str(context.get("tag", value))
        choices = re.findall(r"'([^']*)'", context.get("expected") or context["expected_tags"])
        return f"'{word}' is not known; {suggestion(word, choices)}"
    message = message.removeprefix("Value error, ").removeprefix("Input ")
    return message if isinstance(value, dict | list) else f"{message}, not {value!r}"


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, with a limit on nesting and with YAML 1.1's surprising numbers corrected."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


# YAML 1.1 wants a dot and a signed exponent, and would read 5e-4 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
# YAML 1.1 would also read 010 as eight and 1:30 as ninety.
_Loader.add_constructor(
    "tag:yaml.org,2002:int",
    lambda loader, node: int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else node.value,
)


class _TextLoader(_Loader):
    """A loader that reads every scalar as text, or as null if it is empty."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^$"), [""])


def read_document(path: Path, *, as_text: bool = False) -> Document:
    return parse_document(read_limited(path, MAX_BYTES, "a YAML file"), str(path), as_text=as_text)


def parse_document(text: bytes | str, name: str, *, as_text: bool = False) -> Document:
    """Parses YAML, or raises InputError. With `as_text`, numbers and booleans stay strings."""
    try:
        loader = (_TextLoader if as_text else _Loader)(text)
        root = loader.get_single_node()
        if root is None:
            return Document(name, None)
        origins = {}
        for count, (path, line) in enumerate(_walk(root, ())):
            if count > MAX_VALUES:
                raise InputError(f"{name}: holds more than {MAX_VALUES} values once its aliases are expanded")
            origins[path] = f"{name}, line {line}"
        return Document(name, loader.construct_document(root), origins)
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{location}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: not UTF-8 text: {str(error).splitlines()[0]}") from None
    except InputError:
        raise
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        # PyYAML's constructors raise these on values such as 2026-13-01 or `!!bool maybe`.
        raise InputError(f"{name}: not valid YAML: {error}") from None


def _walk(node: yaml.Node, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    """Yields every key path with its line. Follows aliases, and refuses a repeated key, which YAML would drop."""
    if len(path) > MAX_DEPTH:
        raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*path, index), item.start_mark.line + 1
            yield from _walk(item, (*path, index))
    elif isinstance(node, yaml.MappingNode):
        seen: set[Hashable] = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key should be a word", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
            yield (*path, key.value), key.start_mark.line + 1
            yield from _walk(value, (*path, key.value))
