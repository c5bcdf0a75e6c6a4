"""Names the code that is running."""

import hashlib
from pathlib import Path
from types import ModuleType

from kilonet import __version__

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".cpp")


def release_of(*packages: ModuleType) -> str:
    """The version, and a digest that tells apart the installations from git, and the edited ones, that share it."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES and not path.name.startswith("."):
                digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:8]}"
