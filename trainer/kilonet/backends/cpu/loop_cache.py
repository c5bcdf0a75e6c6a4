"""The disk cache of compiled loops: one file for each key, which is a hash of all that the code depends on.

A file's name is its key, it appears by an atomic rename, and its checksum covers its name. So processes can share the
folder without a lock: whoever writes a name writes the same code, and a damaged or misplaced file is just a miss.
"""

import hashlib
import inspect
import secrets
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numba
import numpy as np

from kilonet.host.cache import cache_folder, local_code_folder

_HERE = Path(__file__).parent
_CHECKSUM_BYTES = 4
# Code from these is identified by its name, as their versions are part of every key.
_LIBRARIES = {"numba", "llvmlite", "numpy", *sys.stdlib_module_names}


@cache
def folder() -> Path:
    """The first place that can be written. Each version of this package's source has a folder of its own there."""
    source = b"".join(path.read_bytes() for path in sorted(_HERE.glob("[a-z]*.py")))
    name = f"loops-{hashlib.sha256(source).hexdigest()[:12]}"
    for parent in (numba.config.CACHE_DIR or _HERE / "__pycache__", cache_folder() / "kernels"):
        with suppress(OSError):  # read-only, as in a container's image
            Path(parent, name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=Path(parent, name)).close()
            return Path(parent, name)
    return local_code_folder() / name


def read(name: str) -> bytes | None:
    """The content that was written under that name, or None if the file is missing, unreadable or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(name, content) else None


def write(name: str, content: bytes) -> None:
    """Publishes a file atomically. If that fails, as on a full disk, the next start just compiles the loop again."""
    unfinished = folder() / f"{name}.{secrets.token_hex(6)}.partial"
    with suppress(OSError):
        try:
            folder().mkdir(exist_ok=True)
            unfinished.write_bytes(_checksum(name, content) + content)
            unfinished.replace(folder() / name)
        finally:
            unfinished.unlink(missing_ok=True)


def _checksum(name: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")


def fingerprint(value: object) -> str:
    """A hash of a value that is the same in every process.

    A function's covers its code, defaults and closure, and every global that it names, in whichever module: constants
    by value, and functions and classes in the same way. It is taken from the code in memory, since a source file may
    have been replaced after its import.
    """
    words = [sys.version, *_describe(value, {})]
    return hashlib.sha256("\0".join(words).encode()).hexdigest()


def _describe(value: object, seen: dict[object, int]) -> Iterator[str]:
    """Strings that together identify the value. `seen` numbers the functions and classes that were described."""
    match value:
        case Enum():
            yield from _describe((type(value), value.name), seen)
        case None | int() | float() | str() | bytes() | np.generic():
            yield repr(value)
        case tuple() | list():
            yield f"{type(value).__name__}{getattr(value, '_fields', '')} of {len(value)}"
            for item in value:
                yield from _describe(item, seen)
        case dict():
            yield from _describe(list(value.items()), seen)
        case set() | frozenset():
            yield from _describe(sorted(value, key=repr), seen)
        case np.ndarray():
            yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        case CodeType():
            arguments = value.co_varnames, value.co_argcount
            parts = value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, arguments
            yield from _describe(parts, seen)
        case ModuleType():
            yield value.__name__
        case property():
            yield from _describe(value.fget, seen)
        case partial():
            yield from _describe((value.func, value.args, value.keywords), seen)
        case FunctionType() | type() if _is_from_library(value.__module__):
            yield f"{value.__module__}.{value.__name__}"
        case FunctionType() | type() if value in seen:
            yield f"number {seen[value]}"
        case FunctionType() | type():
            seen[value] = len(seen)
            yield from _describe(_class_parts(value) if isinstance(value, type) else _function_parts(value), seen)
        case _ if hasattr(value, "__wrapped__"):  # a compiled loop, an intrinsic, a static method or a cached function
            yield from _describe((value.__wrapped__, getattr(value, "targetoptions", None)), seen)
        case _:
            # A repr that holds an address differs between processes, which costs a compilation and is never wrong.
            yield repr(value)


def _function_parts(function: FunctionType) -> object:
    names = sorted(_names_in(function.__code__))
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    modules = [value for value in (*named.values(), *closure) if isinstance(value, ModuleType)]
    attributes: dict[tuple[str, str], object] = {}
    for module in modules:  # which grows, for `package.module.CONSTANT`
        if not _is_from_library(module.__name__):
            found = {(module.__name__, name): vars(module)[name] for name in names if name in vars(module)}
            modules += [value for value in found.values() if isinstance(value, ModuleType) and value not in modules]
            attributes |= found
    return function.__code__, function.__defaults__, function.__kwdefaults__, closure, named, attributes


def _class_parts(cls: type) -> object:
    if issubclass(cls, Enum):
        return cls.__name__, {member.name: member.value for member in cls}
    members = {
        name: member
        for name, member in vars(cls).items()
        if inspect.isfunction(member) or name in ("_fields", "_field_defaults") or not name.startswith("_")
    }
    return cls.__name__, cls.__bases__, members


def _names_in(code: CodeType) -> set[str]:
    """The global and attribute names that the code uses, with those of the functions nested in it."""
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _is_from_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES
