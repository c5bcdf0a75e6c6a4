"""A definition as the plain values that a checkpoint stores. docs/formats.md describes them."""

import hashlib
import inspect
import json
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from kilonet.config.documents import Document, KeyPath
from kilonet.config.section import Count, Integer, Section
from kilonet.errors import suggestion
from kilonet.graph.function import FUNCTIONS, Function
from kilonet.graph.ops.input import InputFunction
from kilonet.network.definition import MAX_NODES, Definition, Node
from kilonet.network.source import ModelSource


class _StoredNode(Section):
    kind: str
    module: str
    layer: Annotated[Integer, Field(ge=-1)]
    inputs: tuple[Annotated[Integer, Field(ge=0)], ...]
    settings: dict[str, Any]


class _StoredGraph(Section):
    classes: Count
    nodes: Annotated[list[_StoredNode], Field(min_length=2, max_length=MAX_NODES)]
    module_types: dict[str, str]
    aliases: dict[str, str]


@dataclass(frozen=True)
class StoredGraph(ModelSource):
    """A definition from a checkpoint, whose classifier is resized for other classes."""

    definition: Definition

    def define(self, name: str, image_shape: tuple[int, ...], classes: int) -> Definition:
        return self.definition.with_classes(classes)

    def identity(self) -> dict[str, object]:
        digest = hashlib.sha256(json.dumps(dump_definition(self.definition)).encode()).hexdigest()[:16]
        return {"the model": f"a stored graph with the hash {digest}"}


def dump_definition(definition: Definition) -> dict[str, Any]:
    """Every default is written out, so that a later release's cannot change the network."""
    nodes = [
        {
            "kind": node.function.kind,
            "module": node.module,
            "layer": node.layer,
            "inputs": list(node.inputs),
            "settings": node.function.model_dump(mode="json"),
        }
        for node in definition.nodes
    ]
    names = {"module_types": dict(definition.module_types), "aliases": dict(definition.aliases)}
    return {"classes": definition.classes, "nodes": nodes, **names}


def parse_definition(
    document: Document, values: Any, path: KeyPath, first: type[Function] = InputFunction
) -> Definition:
    """Validates a stored graph that is at `path` in the document, and whose input is of the kind `first`."""
    stored, nodes = document.check(_StoredGraph, values, path), []
    for index, node in enumerate(stored.nodes):
        where = (*path, "nodes", index)
        if node.kind not in FUNCTIONS:
            raise document.error(
                (*where, "kind"), f"'{node.kind[:40]}' is not known; {suggestion(node.kind[:40], FUNCTIONS)}"
            )
        function = document.check(FUNCTIONS[node.kind], node.settings, (*where, "settings"))
        if isinstance(function, first) != (index == 0) or any(earlier >= index for earlier in node.inputs):
            raise document.error(where, "the input must be the first node, and each other must read earlier ones")
        try:
            inspect.signature(function.emit).bind(None, *node.inputs)
        except TypeError:
            raise document.error((*where, "inputs"), f"are too many or too few for a {node.kind}") from None
        nodes.append(Node(function, node.inputs, node.module, node.layer))
    return Definition(tuple(nodes), stored.classes, stored.module_types, stored.aliases)
