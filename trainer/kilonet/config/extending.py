"""A recipe that extends another: its keys are laid over the other's, section by section."""

import os
from pathlib import Path
from typing import Any

from kilonet.config.catalog import shipped_recipes
from kilonet.config.documents import Document, read_document
from kilonet.errors import suggestion

_MAX_DEPTH = 16
# Setting the first undoes an earlier setting of the second, which would otherwise win or contradict it.
_DISPLACED = {"epochs": "max_batches", "image_size": "image_width"}


def make_way(earlier: dict[str, Any], key: str, value: Any) -> None:
    earlier.pop(_DISPLACED.get(key, ""), None)
    if key == "batch" and type(value) is type(earlier.get("micro_batch")) is int and 0 < value < earlier["micro_batch"]:
        earlier["micro_batch"] = value


def extended(document: Document, path: Path, chain: tuple[Path, ...] = ()) -> tuple[Document, Path]:
    """With all that it inherits, and the folder of the file that names the model."""
    if (name := document.content.pop("extends", None)) is None:
        return document, path.parent
    if not isinstance(name, str):
        raise document.error(("extends",), "should be one recipe's name or file")
    base_path, chain = shipped_recipes().get(name, path.parent / name), (*chain, path.resolve())
    if not os.path.isfile(base_path):  # noqa: PTH113  (pathlib's raises on a name that is too long)
        hint = (
            f"{base_path}: no such file"
            if Path(name).suffix
            else f"'{name}' is not known; {suggestion(name, shipped_recipes())}"
        )
        raise document.error(("extends",), hint)
    if base_path.resolve() in chain or len(chain) >= _MAX_DEPTH:
        raise document.error(("extends",), f"leads back to {base_path}, or through more than {_MAX_DEPTH} recipes")
    base = read_document(base_path)
    if not isinstance(base.content, dict):
        raise document.error(("extends",), f"{base_path} is not a YAML recipe")
    base, folder = extended(base, base_path, chain)
    for key, value in document.content.items():
        make_way(base.content, key, value)
    for key, value in document.content.items():
        is_section = isinstance(value, dict) and isinstance(base.content.get(key), dict)
        base.content[key] = base.content[key] | value if is_section else value
    merged = Document(document.name, base.content, base.origins | document.origins)
    return merged, path.parent if "model" in document.content else folder
