"""Sections of `key=value` lines, as Darknet's .cfg and .data files have them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from kilonet.errors import InputError, suggestion
from kilonet.text import numbered_lines

MAX_BYTES = 1 << 20
_MAX_LINE_LENGTH = 4096
_MOST_SHOWN = 40  # characters of a user's word
_MOST_WARNINGS = 20

_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,60}|\.\d{1,60})(e[-+]?\d{1,3})?", re.ASCII)
_REMARK = re.compile(r"[#;].*")


class Option(NamedTuple):
    text: str
    place: str  # the file and line


class Warnings(list[str]):
    @property
    def is_full(self) -> bool:
        return len(self) > _MOST_WARNINGS

    def add(self, place: str, problem: str) -> None:
        if not self.is_full:
            self.append(f"{place}: {problem if len(self) < _MOST_WARNINGS else 'further warnings are left out'}")


@dataclass
class Options:
    """One section. It notes which keys were asked for, so that it can name the others."""

    name: str
    place: str
    warnings: Warnings
    given: dict[str, Option] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)

    def take(self, line: str, place: str) -> None:
        key, equals, text = line.partition("=")
        key, text = _squeezed(key), text.strip()
        if not equals or not key:
            raise InputError(f"{place}: should be key=value, not {shown(line)}")
        if not _REMARK.sub("", text):
            self.warnings.add(place, f"{shown(key)} has no value, so it is passed over")
        elif _squeezed(self.given.setdefault(key, Option(text, place)).text) != _squeezed(text):
            first = shown(self.given[key].text)
            self.warnings.add(place, f"{shown(key)} is given again; as in Darknet, the first value, {first}, counts")

    def place_of(self, key: str) -> str:
        return self.given[key].place if key in self.given else self.place

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.place_of(key)}: {key}: {problem}")

    def warn(self, key: str, problem: str) -> None:
        self.warnings.add(self.place_of(key), f"{key}: {problem}")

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

    def warn_of_unknown_keys(self) -> None:
        for key, option in self.given.items():
            if key not in self._asked and not self.warnings.is_full:
                hint = suggestion(key[:_MOST_SHOWN], self._asked)
                hint = f"; {hint}" if hint.endswith("?") else ""
                self.warnings.add(
                    option.place, f"{shown(key)} is not a key of [{self.name}], so it is passed over{hint}"
                )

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
            self.warn(key, f"{shown(item)} is read as {value:g}, as in Darknet")
        return value


def _squeezed(text: str) -> str:
    return "".join(_REMARK.sub("", text).split()).lower()


def shown(text: str) -> str:
    return repr(text[:_MOST_SHOWN] + "..." * (len(text) > _MOST_SHOWN))


def parse_sections(content: bytes, name: str, warnings: Warnings, opening: str | None = None) -> list[Options]:
    """`opening` names the section of any lines before the first heading. Without it they are refused."""
    sections = [Options(opening, name, warnings)] if opening else []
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
            sections.append(Options(heading[1:-1], place, warnings))
        elif sections:
            sections[-1].take(line, place)
        else:
            raise InputError(f"{place}: a cfg should begin with [net], not {shown(line)}")
    return sections
