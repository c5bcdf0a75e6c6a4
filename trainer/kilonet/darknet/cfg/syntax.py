"""Sections of `key=value` lines, as Darknet's .cfg and .data files have them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from kilonet.config.sources import COMMAND_LINE
from kilonet.errors import InputError, Objection, Use, suggestion
from kilonet.host.text import numbered_lines

MAX_BYTES = 1 << 20
_MAX_LINE_LENGTH = 4096
_MOST_SHOWN = 40  # characters of a user's word

_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,60}|\.\d{1,60})(e[-+]?\d{1,3})?", re.ASCII)
_REMARK = re.compile(r"[#;].*")


class Option(NamedTuple):
    text: str
    place: str  # the file and line


@dataclass
class Options:
    """One section. It notes which keys were asked for, so that it can name the others."""

    name: str
    place: str
    given: dict[str, Option] = field(default_factory=dict)
    objections: list[Objection] = field(default_factory=list)
    _unclear: dict[str, str] = field(default_factory=dict)  # by key, why its lines do not say one thing
    _asked: set[str] = field(default_factory=set)

    def take(self, line: str, place: str) -> None:
        key, equals, text = line.partition("=")
        key, text = _squeezed(key), text.strip()
        if not equals or not key:
            raise InputError(f"{place}: should be key=value, not {shown(line)}")
        if not _REMARK.sub("", text):
            self._unclear[key] = f"{place}: {shown(key)} has no value; give it one, or remove the line"
        elif _squeezed(self.given.setdefault(key, Option(text, place)).text) != _squeezed(text):
            first = self._as_override(key[:_MOST_SHOWN], _squeezed(self.given[key].text)[:_MOST_SHOWN])
            remedy = "remove one" if self.name == "data" else f"remove one, or give {first}, which Darknet would take"
            self._unclear[key] = f"{place}: {shown(key)} is given again; {remedy}"

    def override(self, key: str, text: str) -> None:
        self.given[key] = Option(text, COMMAND_LINE)
        self._unclear.pop(key, None)

    def place_of(self, key: str) -> str:
        return self.given[key].place if key in self.given else self.place

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.place_of(key)}: {key}: {problem}")

    def object(self, key: str, problem: str, use: Use, accepted: float | None = None) -> None:
        """An override with the `accepted` value settles it."""
        remedy = "" if accepted is None else f"; give {self._as_override(key, f'{accepted:g}')} to train without that"
        self.objections.append(Objection(str(self.error(key, problem + remedy)), use))

    def _as_override(self, key: str, text: str) -> str:
        return f"{key}={text}" if self.name in ("net", "network") else f"{self.name}.{key}={text}"

    def text(self, key: str) -> str | None:
        """As it was written, for a path."""
        self._asked.add(key)
        return self.given[key].text if key in self.given else None

    def word(self, key: str, default: str) -> str:
        return _squeezed(self.text(key) or default)

    def number(self, key: str, default: float) -> float:
        return self._one(key, is_whole=False) if self.text(key) else default

    def integer(self, key: str, default: int) -> int:
        return int(self._one(key, is_whole=True)) if self.text(key) else default

    def numbers(self, key: str, *, is_whole: bool = False) -> list[float]:
        """Of a key that is required."""
        if not self.text(key):
            raise InputError(f"{self.place}: [{self.name}] needs {key}=")
        return [self._parse(key, item, is_whole) for item in self.word(key, "").rstrip(",").split(",")]

    def integers(self, key: str) -> list[int]:
        return list(map(int, self.numbers(key, is_whole=True)))

    def is_set(self, key: str, neutral: float = 0) -> bool:
        return self.number(key, neutral) != neutral

    def pass_over(self, keys: Collection[str]) -> None:
        self._asked.update(keys)

    def finish(self, unknown: Use) -> None:
        """Objects to the lines that were not taken. An `unknown` key rules out that use."""
        if (key := next((key for key in self.given if key not in self._asked), None)) is not None:
            hint = suggestion(key[:_MOST_SHOWN], self._asked)
            problem = f"{shown(key)} is not a key of [{self.name}]; {hint if hint.endswith('?') else 'remove it'}"
            self.objections.append(Objection(f"{self.given[key].place}: {problem}", unknown))
        self.objections += (Objection(message, Use.RUN) for message in self._unclear.values())

    def _one(self, key: str, is_whole: bool) -> float:
        first, *others = self.numbers(key, is_whole=is_whole)
        if others:
            raise self.error(
                key, f"should be one number, with a point for any decimals, not {shown(self.word(key, ''))}"
            )
        return first

    def _parse(self, key: str, item: str, is_whole: bool) -> float:
        """Darknet reads as much of a number as it can. Where that is surely not what was meant, this refuses."""
        number = _NUMBER.match(item)
        if not number or abs(value := float(number[0])) >= 2**63:
            raise self.error(key, f"should be a number, not {shown(item)}")
        if is_whole and number[2]:
            raise self.error(key, f"Darknet would not read the exponent of {shown(item)}; write the number out")
        value = int(value) if is_whole else value
        if number[0] != item or value != float(number[0]):
            problem = f"Darknet reads {shown(item)} as {value:g}; write the number alone"
            self._unclear[key] = str(self.error(key, problem))
        return value


def _squeezed(text: str) -> str:
    return "".join(_REMARK.sub("", text).split()).lower()


def shown(text: str) -> str:
    return repr(text[:_MOST_SHOWN] + "..." * (len(text) > _MOST_SHOWN))


def parse_sections(content: bytes, name: str, opening: str | None = None) -> list[Options]:
    """`opening` names the section of any lines before the first heading. Without it they are refused."""
    sections = [Options(opening, name)] if opening else []
    for number, line in numbered_lines(content, name):
        place = f"{name}, line {number}"
        if line.startswith(("#", ";")):
            continue
        if len(line) > _MAX_LINE_LENGTH:
            raise InputError(f"{place}: is longer than {_MAX_LINE_LENGTH} characters")
        if line.startswith("["):
            heading = _squeezed(line)
            if not heading.endswith("]"):
                raise InputError(f"{place}: should be a section's name alone, such as [maxpool], not {shown(line)}")
            sections.append(Options(heading[1:-1], place))
        elif sections:
            sections[-1].take(line, place)
        else:
            raise InputError(f"{place}: a cfg should begin with [net], not {shown(line)}")
    return sections
