"""Runs stored sources as a package of their own, so that neither the files on the disk nor other code is involved."""

import builtins
import hashlib
import importlib
import json
import linecache
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from kilonet.user_code.sources import Sources

# The module of the first file, whose own name need not be an identifier.
_FIRST = "_first_file"


def import_first(folder: Path, sources: Sources) -> ModuleType:
    """Runs the first of the sources, once in a process. Its `__file__` and its tracebacks name `folder`."""
    digest = hashlib.sha256(json.dumps([str(folder), sources]).encode()).hexdigest()[:16]
    package = f"_user_code_{digest}"
    if package not in sys.modules:
        sys.meta_path.insert(0, _StoredPackage(package, folder, sources))
    first = next(iter(sources)).rpartition(".")[0]
    return importlib.import_module(f"{package}.{first if first.isidentifier() else _FIRST}")


class _StoredPackage(MetaPathFinder, Loader):
    def __init__(self, package: str, folder: Path, sources: Sources) -> None:
        self._package, self._folder, self._sources = package, folder, sources
        self._files: dict[str, str | None] = {package: None}  # by module; None for a folder without __init__.py
        for name in sources:
            parts = name.rpartition(".")[0].removesuffix("/__init__").split("/")
            for depth in range(1, len(parts)):
                self._files.setdefault(".".join([package, *parts[:depth]]), None)
            self._files[".".join([package, *parts])] = name
        self._files[f"{package}.{_FIRST}"] = next(iter(sources))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        file = self._files[name]
        return ModuleSpec(name, self, is_package=file is None or file.endswith("/__init__.py"))

    def exec_module(self, module: ModuleType) -> None:
        if file := self._files[module.__name__]:
            source, path = self._sources[file], str(self._folder / file)
            linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path  # for a debugger
            vars(module).update(__file__=path, __builtins__=vars(builtins) | {"__import__": self._import})
            exec(compile(source, path, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """What an import statement calls. It finds a module of this package by its plain name."""
        top = f"{self._package}.{name.partition('.')[0]}"
        if level or top not in self._files:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[top]
