"""Reads layer lists from YAML and Python files, and converts them to and from the values that a checkpoint stores."""

import bdb
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kilonet.config.documents import Document, KeyPath
from kilonet.errors import InputError, suggestion
from kilonet.layers import LAYER_TYPES, Layer, Softmax
from kilonet.layers.losses import LossLayer
from kilonet.layers.network import MAX_LAYERS


def parse_layers(document: Document, entries: Any, path: KeyPath = (), *, as_stored: bool = False) -> tuple[Layer, ...]:
    """Validates a list of layers that is at `path` in the document.

    A list that does not end in a loss gets a softmax, unless it comes from a checkpoint (`as_stored`).
    """
    if not isinstance(entries, list) or not entries:
        raise document.error(path, "should be a list of layers")
    if len(entries) > MAX_LAYERS:
        raise document.error(path, f"has {len(entries)} layers, and the limit is {MAX_LAYERS}")
    layers = [_parse_layer(document, entry, (*path, index)) for index, entry in enumerate(entries)]
    return tuple(layers) if as_stored or isinstance(layers[-1], LossLayer) else (*layers, Softmax())


def _parse_layer(document: Document, entry: Any, path: KeyPath) -> Layer:
    if type(entry) in LAYER_TYPES.values():
        layer: Layer = entry
        return layer
    if not isinstance(entry, dict) or "type" not in entry:
        raise document.error(path, "should be one of kilonet's layers with its type, such as {type: maxpool, size: 2}")
    keys = dict(entry)
    kind = str(keys.pop("type"))
    if kind not in LAYER_TYPES:
        raise document.error((*path, "type"), f"'{kind}' is not known; {suggestion(kind, LAYER_TYPES)}")
    return document.check(LAYER_TYPES[kind], keys, path)


def dump_layers(layers: Sequence[Layer]) -> list[dict[str, Any]]:
    """The layers as plain values with every default written out, so that a later release's cannot change them."""
    return [{"type": layer.type} | layer.model_dump(mode="json", by_alias=True) for layer in layers]


def run_python_file(path: Path) -> tuple[Layer, ...]:
    """Runs a model's Python file and calls its `layers()`. The file may import the modules beside it."""
    folder = str(path.resolve().parent)
    sys.path.append(folder)
    try:
        define = runpy.run_path(str(path)).get("layers")
        entries = list(define()) if callable(define) else None
    except bdb.BdbQuit:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else None
        if isinstance(error, SyntaxError):
            line = error.lineno
        location = f"{path}, line {line}" if line else path
        raise InputError(f"{location}: {_describe(error)}") from None
    finally:
        sys.path.remove(folder)
    if entries is None:
        raise InputError(f"{path}: should define a function layers() that returns a list of layers")
    return parse_layers(Document(str(path), entries), entries)


def _describe(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {error}"
    first = error.errors()[0]
    key = first["loc"][0] if first["loc"] else first.get("ctx", {}).get("key")
    return f"{error.title}: {key}: {first['msg']}" if key else f"{error.title}: {first['msg']}"
