"""How a recipe names the user's code."""

import re
from pathlib import Path

_REFERENCE = re.compile(r"(.+\.py):([^\W\d]\w*)", re.IGNORECASE | re.DOTALL)


def split_reference(reference: str) -> tuple[Path, str] | None:
    """The two parts of FILE.py:NAME, or None for any other text."""
    match = _REFERENCE.fullmatch(reference)
    return (Path(match[1]), match[2]) if match else None


def object_label(name: str) -> str:
    """What a recipe holds in place of a module or function that `kilonet.train` was handed."""
    return f"<{name}>"


def is_object_label(text: object) -> bool:
    return isinstance(text, str) and text.startswith("<") and text.endswith(">")
