"""The version of the code that is running."""

import hashlib
from pathlib import Path
from types import ModuleType

VERSION = "0.1.0"  # pyproject.toml reads it here, so that a checkout knows it without being installed

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".cpp")


def release(*other_packages: ModuleType) -> str:
    """The version with a digest of the source, which tells apart git checkouts and edited copies of one version."""
    digest = hashlib.sha256()
    for folder in (Path(__file__).parents[1], *(Path(package.__path__[0]) for package in other_packages)):
        for path in sorted(folder.rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES and not path.name.startswith("."):
                digest.update(path.read_bytes())
    return f"{VERSION}+{digest.hexdigest()[:8]}"
