"""A function or class of the user's: one that a recipe names as FILE.py:NAME, or one that `kilonet.train` is handed."""

import ast
import hashlib
import json
import sys
from collections.abc import Container
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from kilonet.errors import InputError, suggestion
from kilonet.user_code.describing import describe, file_of
from kilonet.user_code.importing import import_first
from kilonet.user_code.mistakes import Line, explained
from kilonet.user_code.references import object_label, split_reference
from kilonet.user_code.sources import Sources, read_sources

_PICKLED_FILE = "<dynamic-code>"


@dataclass(frozen=True)
class UserFunction:
    """It can be sent to another process, and a checkpoint can store its `sources`. Only `load` runs anything."""

    reference: str  # FILE.py:NAME with an absolute path, or an object's label
    sources: Sources  # of an object, just its own text as far as that is known
    pickled: bytes | None = None  # the object; never stored
    search_path: tuple[str, ...] = ()  # where its process finds the modules that it refers to
    defined_in: str | None = None  # its file, which cloudpickle leaves out

    @property
    def path(self) -> Path | None:
        parts = split_reference(self.reference)
        return parts[0] if parts else None

    @property
    def digest(self) -> str:
        """A hash of its name and code. Comments, docstrings, layout and the files' places do not count."""
        trees = [_without_layout(source) for source in self.sources.values()]
        return hashlib.sha256(json.dumps([self.reference.rpartition(":")[2], trees]).encode()).hexdigest()[:16]

    def blamed(self) -> AbstractContextManager[None]:
        """A context that raises any error as an InputError, with the user's file and line."""
        return explained(self._locate)

    def _locate(self, line: Line | None) -> str:
        if line and self.defined_in and line.file == _PICKLED_FILE:
            line = line._replace(file=self.defined_in)
        return str(line or self.reference)

    def load(self) -> Any:
        with self.blamed():
            if self.pickled is not None:
                sys.path += [folder for folder in self.search_path if folder not in sys.path]
                return cloudpickle.loads(self.pickled)
            if (parts := split_reference(self.reference)) is None:
                raise InputError("was handed to kilonet.train, so call that again with the same function")
            path, name = parts
            names = vars(import_first(path.parent, self.sources))
            if name not in names:
                own = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
                raise InputError(f"the file defines no '{name}'" + (f"; {suggestion(name, own)}" if own else ""))
            return names[name]


def capture(reference: str) -> UserFunction:
    """Reads the file of FILE.py:NAME as it is now."""
    if (parts := split_reference(reference)) is None:
        raise InputError(f"{reference}: stands for a function of a Python script; give FILE.py:NAME")
    return UserFunction(reference, read_sources(parts[0]))


def handed(function: object, role: str = "function", taken: Container[str] = ()) -> UserFunction:
    """Wraps a function or a callable object. One from a script or a notebook is pickled by value.

    Its label has its name, or else its `role`.
    """
    name = getattr(function, "__name__", type(function).__name__)
    label = object_label(name if name.isidentifier() and object_label(name) not in taken else role)
    with explained(lambda _: f"{label}: cannot be sent to other processes"):
        pickled = cloudpickle.dumps(function)
    return UserFunction(label, {label: describe(function)}, pickled, tuple(sys.path), file_of(function))


def _without_layout(source: str) -> str:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the lines around a lambda need not be whole statements
        return source
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)
