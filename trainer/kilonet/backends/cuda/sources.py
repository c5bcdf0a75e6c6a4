"""Expands a `.cu` file and its includes into one text, which the compiler gets and the cache is keyed on."""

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
    """A unit of compilation: one `.cu` file with one set of preprocessor defines."""

    file: str
    defines: tuple[tuple[str, int | str], ...]

    @staticmethod
    def of(file: str, defines: Mapping[str, int | str]) -> "Module":
        """Builds a module without the defines that its source never uses, so they cause no extra compilation."""
        return Module(file, tuple(item for item in defines.items() if item[0] in _words_in(file)))

    def text(self, ptx_header: Path | None = None) -> str:
        """Returns the source with each header pasted at its first #include. `ptx_header` replaces ptx.cuh."""
        lines = [f"#define {name} {value}" for name, value in self.defines]
        _expand(self.file, {"ptx.cuh": ptx_header} if ptx_header else {}, set(), lines)
        return "\n".join(lines) + "\n"


def kernels_in(text: str) -> dict[str, str]:
    """Maps the name of each kernel in the source to the constant that gives its maximum threads per block."""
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
