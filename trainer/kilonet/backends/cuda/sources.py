"""Kernel source files, put together into the one text that a compiler gets and a cache is keyed on."""

import re
from dataclasses import dataclass
from pathlib import Path

KERNELS = Path(__file__).parent / "kernels"

_INCLUDE = re.compile(r'^#include "(.+)"$')
_KERNEL = re.compile(r"^KERNEL\((\w+)\) (\w+)\(", re.MULTILINE)


@dataclass(frozen=True)
class Module:
    """One `.cu` file with one set of defines."""

    file: str
    defines: tuple[tuple[str, int | str], ...]

    def text(self, ptx_header: Path | None = None) -> str:
        """`ptx_header` stands in for ptx.cuh. Each header is included once, where it is first named."""
        lines = [f"#define {name} {value}" for name, value in self.defines]
        _expand(self.file, {"ptx.cuh": ptx_header} if ptx_header else {}, set(), lines)
        return "\n".join(lines) + "\n"


def kernels_in(text: str) -> dict[str, str]:
    """Each kernel's name, and the constant that gives its most threads a block."""
    return {name: max_threads for max_threads, name in _KERNEL.findall(text)}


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
