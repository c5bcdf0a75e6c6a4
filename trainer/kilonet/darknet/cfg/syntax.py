"""Parses the sections of `key=value` lines in Darknet's .cfg and .data files."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from kilonet.config.sources import COMMAND_LINE
from kilonet.errors import InputError, RecipeProblem, RecipeUse, suggestion
from kilonet.host.text import numbered_lines

MAX_BYTES = 1 << 20
_MAX_LINE_LENGTH = 4096
_MAX_QUOTED = 40  # characters of a user's text in a message

_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,60}|\.\d{1,60})(e[-+]?\d{1,3})?", re.ASCII)
_COMMENT = re.compile(r"[#;].*")


class Option(NamedTuple):
    text: str
    location: str  # the file and line


@dataclass
class Options:
    """The keys of one section, with typed getters. It records which keys were read, to report the others."""

    name: str
    location: str
    given: dict[str, Option] = field(default_factory=dict)
    problems: list[RecipeProblem] = field(default_factory=list)
    _ambiguous: dict[str, str] = field(default_factory=dict)  # by key, the message that says why it is ambiguous
    _read_keys: set[str] = field(default_factory=set)

    def add_line(self, line: str, location: str) -> None:
        key, equals, text = line.partition("=")
        key, text = _normalized(key), text.strip()
        if not equals or not key:
            raise InputError(f"{location}: should be key=value, not {quoted(line)}")
        if not _COMMENT.sub("", text):
            self._ambiguous[key] = f"{location}: {quoted(key)} has no value; give it one, or remove the line"
        elif _normalized(self.given.setdefault(key, Option(text, location)).text) != _normalized(text):
            first = self._as_override(key[:_MAX_QUOTED], _normalized(self.given[key].text)[:_MAX_QUOTED])
            remedy = "remove one" if self.name == "data" else f"remove one, or give {first}, which Darknet would take"
            self._ambiguous[key] = f"{location}: {quoted(key)} is given again; {remedy}"

    def override(self, key: str, text: str) -> None:
        self.given[key] = Option(text, COMMAND_LINE)
        self._ambiguous.pop(key, None)

    def location_of(self, key: str) -> str:
        return self.given[key].location if key in self.given else self.location

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.location_of(key)}: {key}: {problem}")

    def add_problem(self, key: str, problem: str, use: RecipeUse, accepted: float | None = None) -> None:
        """Records a problem that rules out `use`. The message suggests an override with the `accepted` value."""
        remedy = "" if accepted is None else f"; give {self._as_override(key, f'{accepted:g}')} to train without that"
        self.problems.append(RecipeProblem(str(self.error(key, problem + remedy)), use))

    def _as_override(self, key: str, text: str) -> str:
        return f"{key}={text}" if self.name in ("net", "network") else f"{self.name}.{key}={text}"

    def text(self, key: str) -> str | None:
        """A key's value exactly as it was written, as a path needs it."""
        self._read_keys.add(key)
        return self.given[key].text if key in self.given else None

    def word(self, key: str, default: str) -> str:
        return _normalized(self.text(key) or default)

    def number(self, key: str, default: float) -> float:
        return self._single_number(key, is_whole=False) if self.text(key) else default

    def integer(self, key: str, default: int) -> int:
        return int(self._single_number(key, is_whole=True)) if self.text(key) else default

    def numbers(self, key: str, *, is_whole: bool = False) -> list[float]:
        """The comma-separated numbers of a key that is required."""
        if not self.text(key):
            raise InputError(f"{self.location}: [{self.name}] needs {key}=")
        return [self._parse(key, item, is_whole) for item in self.word(key, "").rstrip(",").split(",")]

    def integers(self, key: str) -> list[int]:
        return list(map(int, self.numbers(key, is_whole=True)))

    def is_set(self, key: str, neutral: float = 0) -> bool:
        """Whether a key has another value than `neutral`."""
        return self.number(key, neutral) != neutral

    def ignore(self, keys: Collection[str]) -> None:
        """Accepts those keys without reading them."""
        self._read_keys.update(keys)

    def finish(self, unknown: RecipeUse) -> None:
        """Records problems for ambiguous lines, and for the first unread key, which rules out the use `unknown`."""
        if (key := next((key for key in self.given if key not in self._read_keys), None)) is not None:
            hint = suggestion(key[:_MAX_QUOTED], self._read_keys)
            problem = f"{quoted(key)} is not a key of [{self.name}]; {hint if hint.endswith('?') else 'remove it'}"
            self.problems.append(RecipeProblem(f"{self.given[key].location}: {problem}", unknown))
        self.problems += (RecipeProblem(message, RecipeUse.RUN) for message in self._ambiguous.values())

    def _single_number(self, key: str, is_whole: bool) -> float:
        first, *others = self.numbers(key, is_whole=is_whole)
        if others:
            raise self.error(
                key, f"should be one number, with a point for any decimals, not {quoted(self.word(key, ''))}"
            )
        return first

    def _parse(self, key: str, item: str, is_whole: bool) -> float:
        """Parses a number as Darknet does, which reads as much as it can. Refuses what was surely not meant so."""
        number = _NUMBER.match(item)
        if not number or abs(value := float(number[0])) >= 2**63:
            raise self.error(key, f"should be a number, not {quoted(item)}")
        if is_whole and number[2]:
            raise self.error(key, f"Darknet would not read the exponent of {quoted(item)}; write the number out")
        value = int(value) if is_whole else value
        if number[0] != item or value != float(number[0]):
            problem = f"Darknet reads {quoted(item)} as {value:g}; write the number alone"
            self._ambiguous[key] = str(self.error(key, problem))
        return value


def _normalized(text: str) -> str:
    """The text in lower case, without its comment or any white space."""
    return "".join(_COMMENT.sub("", text).split()).lower()


def quoted(text: str) -> str:
    """A user's text, quoted and cut short for a message."""
    return repr(text[:_MAX_QUOTED] + "..." if len(text) > _MAX_QUOTED else text)


def parse_sections(content: bytes, name: str, first_section: str | None = None) -> list[Options]:
    """Parses a file into sections.

    Lines before the first heading go into a section named `first_section`. Without that name they are refused.
    """
    sections = [Options(first_section, name)] if first_section else []
    for number, line in numbered_lines(content, name):
        location = f"{name}, line {number}"
        if line.startswith(("#", ";")):
            continue
        if len(line) > _MAX_LINE_LENGTH:
            raise InputError(f"{location}: is longer than {_MAX_LINE_LENGTH} characters")
        if line.startswith("["):
            heading = _normalized(line)
            if not heading.endswith("]"):
                raise InputError(f"{location}: should be a section's name alone, such as [maxpool], not {quoted(line)}")
            sections.append(Options(heading[1:-1], location))
        elif sections:
            sections[-1].add_line(line, location)
        else:
            raise InputError(f"{location}: a cfg should begin with [net], not {quoted(line)}")
    return sections
