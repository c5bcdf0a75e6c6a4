"""Validates a list of layers, from a YAML file, a Python file or an earlier release's checkpoint."""

from typing import Any

from kilonet.config.documents import Document, KeyPath
from kilonet.errors import suggestion
from kilonet.layers import LAYER_TYPES, Layer, Softmax
from kilonet.layers.layer_list import MAX_LAYERS
from kilonet.layers.losses import LossLayer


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
