"""The sources of a recipe's keys: a file and those that it extends, the command line, weights or a stored run."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from kilonet.config.catalog import shipped_recipes
from kilonet.config.documents import Document, KeyPath, parse_document, read_document
from kilonet.config.extensions import is_path_key
from kilonet.config.recipe import SECTIONS, Fusion, Recipe
from kilonet.errors import InputError, suggestion
from kilonet.formats import migrations
from kilonet.user_code.references import is_object_label, split_reference

COMMAND_LINE = "command line"

_MAX_DEPTH = 16
# Setting the first undoes an earlier setting of the second, which would otherwise win or contradict it.
_DISPLACED = {"epochs": "max_batches", "max_batches": "epochs", "image_size": "image_width"}
# These name a file or a module, or go to the user's code. Any other text is a word from a list, or a number in quotes.
_NAMING_KEYS = ("model", "model_args", "freeze", "val_sets", "distill.teacher")


class Author(IntEnum):
    """Who wrote a source. Sources are merged in this order, so a later author's keys override an earlier one's."""

    MODEL = -1  # a shipped model's own preprocessing
    FORMAT = 0  # a file format's own defaults, such as what a cfg means by the keys that it leaves out
    SHIPPED = 1  # a recipe that comes with kilonet
    WEIGHTS = 2  # what pretrained weights were trained with
    RUN = 3  # a run's stored recipe
    OLD_CONFIG = 4  # given by the user, but written by a release that listed keys without effect
    USER = 5  # the user's files and command line


@dataclass(frozen=True)
class Source:
    """The keys that one file, command line or checkpoint sets, before they are merged or validated."""

    name: str
    author: Author
    keys: dict[str, Any]  # by full path, such as "optimizer.lr"
    origins: dict[KeyPath, str] = field(default_factory=dict)  # for messages: the file and line of each key
    folder: Path = Path()  # where a relative path in one of its keys starts

    @property
    def is_users(self) -> bool:
        return self.author >= Author.OLD_CONFIG


class Setting(NamedTuple):
    """The winning value of one key, with the source that set it."""

    value: Any
    precedence: int  # the index of its source among those merged; the highest wins
    source: Source


def merged(sources: Sequence[Source]) -> dict[str, Setting]:
    """Merges the sources in order into one setting for each key. A later, smaller batch lowers the micro-batch."""
    settings: dict[str, Setting] = {}
    for precedence, source in enumerate(sources):
        for key, value in source.keys.items():
            _drop_displaced(settings, key, value)
        settings |= {key: Setting(value, precedence, source) for key, value in source.keys.items()}
    batch, micro_batch = settings.get("batch"), settings.get("micro_batch")
    if (
        batch
        and micro_batch
        and batch.precedence > micro_batch.precedence
        and _is_under(batch.value, micro_batch.value)
    ):
        settings["micro_batch"] = batch
    return settings


def _drop_displaced(earlier: dict[str, Any], key: str, value: Any) -> None:
    if value is not None:
        earlier.pop(_DISPLACED.get(key, ""), None)


def _is_under(batch: Any, micro_batch: Any) -> bool:
    return type(batch) is type(micro_batch) is int and 0 < batch < micro_batch


def from_file(document: Document, path: Path, chain: tuple[Path, ...] = ()) -> list[Source]:
    """The sources in a recipe file: those that it extends, and then itself. `chain` has the files that extend it."""
    content, chain = dict(document.content), (*chain, path.resolve())
    author = Author.SHIPPED if chain[-1] in shipped_recipes().values() else Author.USER
    if migrations.is_recipe_of_version_1(content):
        author = Author.OLD_CONFIG
    if author is Author.OLD_CONFIG or migrations.VERSION_KEY in content:
        try:
            content = migrations.current_recipe(content, str(path))
        except (KeyError, TypeError):
            raise InputError(f"{path}: is not a run's config.yaml as an earlier release wrote it") from None
    name, keys = content.pop("extends", None), {}
    for key, value in content.items():
        for full_key, inner_value in _flattened(document, str(key), value):
            if full_key in keys:
                raise document.error((str(key),), f"sets {full_key} a second time")
            keys[full_key] = inner_value
    origins = {(*str(key_path[0]).split("."), *key_path[1:]): origin for key_path, origin in document.origins.items()}
    source = Source(path.stem if author is Author.SHIPPED else document.name, author, keys, origins, path.parent)
    return [source] if name is None else [*_extended(document, name, path.parent, chain), source]


def _extended(document: Document, name: Any, folder: Path, chain: tuple[Path, ...]) -> list[Source]:
    if not isinstance(name, str):
        raise document.error(("extends",), "should be one recipe's name or file")
    path = shipped_recipes().get(name, folder / name)
    if not os.path.isfile(path):  # noqa: PTH113  (pathlib's raises on a name that is too long)
        unknown = f"'{name}' is not known; {suggestion(name, shipped_recipes())}"
        raise document.error(("extends",), f"{path}: no such file" if Path(name).suffix else unknown)
    if path.resolve() in chain or len(chain) >= _MAX_DEPTH:
        raise document.error(("extends",), f"leads back to {path}, or through more than {_MAX_DEPTH} recipes")
    base = read_document(path)
    if not isinstance(base.content, dict):
        raise document.error(("extends",), f"{path} is not a YAML recipe")
    return from_file(base, path, chain)


def split_override(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"{override}: an override should be KEY=VALUE, such as optimizer.lr=0.1")
    return key, text


def from_command_line(overrides: Iterable[tuple[str, str]], first: dict[str, Any] | None = None) -> Source:
    """A source of KEY=VALUE overrides, applied after the keys in `first`. Of two that clash, the later wins."""
    keys, document = dict(first or {}), Document(COMMAND_LINE, None)
    for key, text in overrides:
        content = parse_document(text, f"{COMMAND_LINE}: {key}").content
        if key == "freeze" and isinstance(content, float):  # a module's name, such as 2.1
            content = text.strip()
        if is_path_key(key) and isinstance(content, int | float):  # a folder's name, such as 2024
            content = text.strip()
        for full, value in _flattened(document, key, content):
            if full != "image_size":  # which does not clash with a width that is given beside it
                _drop_displaced(keys, full, value)
            if full == "batch" and _is_under(value, keys.get("micro_batch")):
                keys["micro_batch"] = value
            keys[full] = value
    return Source(COMMAND_LINE, Author.USER, keys, {tuple(key.split(".")): COMMAND_LINE for key in keys})


def _flattened(document: Document, key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields a key or a whole section as dotted keys with their values."""
    first, *rest = path = tuple(key.split("."))
    if first == "fusion" and not rest and isinstance(value, bool):
        value = dict.fromkeys(Fusion.model_fields, value)
    if key == "distill" and (value is None or str(value).lower() == "none"):
        value = {"teacher": None}
    if first in SECTIONS and not rest:
        if not isinstance(value, dict):
            raise document.error(path, "should be a mapping of keys to values, such as {name: ...}")
        for inner_key, inner_value in value.items():
            yield from _flattened(document, f"{first}.{inner_key}", inner_value)
    elif first in Recipe.model_fields and len(rest) > (1 if first in SECTIONS else 0):
        raise document.error(path, f"'{path[-2]}' has no keys of its own")
    else:
        if isinstance(value, str):
            value = _canonical(key, value)
        yield (key if first in SECTIONS else first), value


def _canonical(key: str, text: str) -> str | int | None:
    """Gives a text value one spelling, because sources are compared before their values are validated."""
    if text.lower() == "none":
        return None
    if key in _NAMING_KEYS or key.partition(".")[0] in _NAMING_KEYS or split_reference(text) or is_object_label(text):
        return text
    return int(text) if re.fullmatch(r"[0-9]{1,19}", text) else text.lower()
