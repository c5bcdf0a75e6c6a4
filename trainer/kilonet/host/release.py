"""The version of the code that is running."""

import hashlib
import os
from functools import cache
from pathlib import Path
from types import ModuleType

VERSION = "0.1.0"  # pyproject.toml reads it here, so that a checkout knows it without being installed

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".cpp")


@cache
def release(*other_packages: ModuleType) -> str:
    """The version with a digest of the source, which tells apart git checkouts and edited copies of one version."""
    digest = hashlib.sha256()
    for root in (Path(__file__).parents[1], *(Path(package.__path__[0]) for package in other_packages)):
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})  # which may hold thousands of compiled loops
            for name in sorted(names):
                if name.endswith(_SOURCE_SUFFIXES) and not name.startswith("."):
                    digest.update(Path(folder, name).read_bytes())
    return f"{VERSION}+{digest.hexdigest()[:8]}"
