"""Reads a user's file together with the modules beside it that it imports. Nothing is run."""

import ast
from collections.abc import Iterator, Mapping
from importlib.util import decode_source, find_spec
from pathlib import Path

from kilonet.errors import InputError
from kilonet.host.text import read_limited
from kilonet.user_code.mistakes import explained

# Every checkpoint holds a copy.
MAX_BYTES = 4 << 20

# The text of each file, by its path from the first file's folder.
Sources = Mapping[str, str]


def read_sources(path: Path) -> dict[str, str]:
    """The file comes first. Raises InputError if one cannot be read, or is not Python."""
    sources: dict[str, str] = {}
    pending, size = [path], 0
    while pending:
        file = pending.pop()
        if (name := file.relative_to(path.parent).as_posix()) in sources:
            continue
        content = read_limited(file, MAX_BYTES, "a file of your own code")
        if (size := size + len(content)) > MAX_BYTES:
            raise InputError(f"{path}: with the modules that it imports, it is larger than {MAX_BYTES} bytes")
        with explained(lambda line, file=file: str(line or file)):  # type: ignore[misc]
            sources[name] = decode_source(content)
            tree = ast.parse(sources[name], file)
        pending += (found for module in _imports(tree, name) for found in _files_of(module, path.parent))
    return sources


def _imports(tree: ast.Module, file_name: str) -> Iterator[list[str]]:
    """The parts of each dotted name that may be a module, wherever in the file it is imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file_name.split("/")[: -node.level] if node.level else []
            module = [*package, *(node.module.split(".") if node.module else ())]
            yield from ([*module, alias.name] for alias in node.names)


def _files_of(module: list[str], folder: Path) -> Iterator[Path]:
    """The files in the folder that importing the module runs."""
    if _is_installed(module[0], folder):
        return
    for part in module:
        folder /= part
        yield from (file for file in (folder / "__init__.py", folder.with_name(f"{part}.py")) if file.is_file())


def _is_installed(name: str, folder: Path) -> bool:
    """Whether Python finds the module somewhere else. A script's own folder is on its path too."""
    try:
        spec = find_spec(name)
    except ValueError:  # a module without a spec, such as __main__
        return True
    if spec is None or spec.origin is None:
        return False
    own = folder.resolve() / name
    return Path(spec.origin).resolve() not in (own.with_name(f"{name}.py"), own / "__init__.py")
