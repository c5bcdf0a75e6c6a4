"""Kernel source files, put together into the one text that a compiler gets and a cache is keyed on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

KERNELS = Path(__file__).parent / "kernels"

_INCLUDE = re.compile(r'^#include "(.+)"$')
_KERNEL = re.compile(r"^KERNEL\((\w+)\) (\w+)\(", re.MULTILINE)


@dataclass(frozen=True)
class Module:
    """One `.cu` file with one set of defines."""

    file: str
    defines: tuple[tuple[str, int | str], ...]

    @staticmethod
    def of(file: str, defines: Mapping[str, int | str]) -> "Module":
        """Leaves out the defines that the source does not name, so that they cause no second compilation."""
        return Module(file, tuple(item for item in defines.items() if item[0] in _words_in(file)))

    def text(self, ptx_header: Path | None = None) -> str:
        """`ptx_header` stands in for ptx.cuh. Each header is included once, where it is first named."""
        lines = [f"#define {name} {value}" for name, value in self.defines]
        _expand(self.file, {"ptx.cuh": ptx_header} if ptx_header else {}, set(), lines)
        return "\n".join(lines) + "\n"


def kernels_in(text: str) -> dict[str, str]:
    """Each kernel's name, and the constant that gives its most threads a block."""
    return {name: max_threads for max_threads, name in _KERNEL.findall(text)}


@cache
def _words_in(file: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", Module(file, ()).text()))


def _expand(file: str, replacements: dict[str, Path], seen: set[str], lines: list[str]) -> None:
    seen.add(file)
    lines.append(f'#line 1 "{file}"')
    for number, line in enumerate(replacements.get(file, KERNELS / file).read_text("utf-8").splitlines(), start=1):
        if include := _INCLUDE.match(line):
            if include[1] not in seen:
                _expand(include[1], replacements, seen, lines)
            lines.append(f'#line {number + 1} "{file}"')
        else:
            lines.append(line)
