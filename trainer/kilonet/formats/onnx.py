"""Writes an ONNX file: the inference graph with a dynamic batch size, and class names and preprocessing as metadata.

Importing this module needs the onnx extra.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from kilonet.errors import InputError
from kilonet.formats.outputs import Outputs, first_bytes
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.onnx import TRACED_IMAGES, OnnxBuilder
from kilonet.host.release import VERSION
from kilonet.network.network import Network

# These versions are old enough for most runtimes.
_OPSET, _IR_VERSION = 17, 8
_PRODUCER = "kilonet"
_MAX_BYTES = 2**31 - 2**26


def export_onnx(path: Path, snapshot: Snapshot, outputs: Outputs, names: Sequence[str]) -> None:
    """`names` are the graph's outputs, of probabilities, logits and features."""
    network = snapshot.network
    if sum(4 * values.size for values in snapshot.weights.values()) > _MAX_BYTES:
        raise InputError(f"{path}: the weights pass 2 GB, which is the limit of one ONNX file")
    height, width, channels = network.preprocessing.shape
    builder, parts = OnnxBuilder(snapshot.weights), {name: _giving(name, network) for name in names}
    results = {}
    for name, part in parts.items():
        graph = part.trace(TRACED_IMAGES, training=False, raw=False)
        results[name] = builder.scores_of(graph, "images")
        if name == "probabilities" and network.preprocessing.flip:
            mirrored = builder("Gather", "images", builder.integers(range(width)[::-1]), axis=3)
            results[name] = builder("Mean", results[name], builder.scores_of(graph, mirrored))
    nodes = [
        helper.make_node(kind, inputs, [name], name, **attributes)
        for kind, inputs, name, attributes in builder.nodes.values()
    ]
    nodes += (helper.make_node("Identity", [result], [name]) for name, result in results.items())
    constants = [numpy_helper.from_array(values, name) for name, values in builder.constants.items()]
    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", channels, height, width])
    scores = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", part.classes])
        for name, part in parts.items()
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "kilonet", [images], scores, constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name=_PRODUCER,
        producer_version=VERSION,
    )
    metadata = {
        "class_names": snapshot.class_names,
        "display_names": snapshot.shown_names,
        "preprocessing": asdict(network.preprocessing),
        "step": snapshot.step,
        "score": snapshot.score and snapshot.score._asdict(),
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    outputs.write({path: [model.SerializeToString()]}, _is_export)


def _giving(name: str, network: Network) -> Network:
    if name == "probabilities":
        return network
    return network.giving_logits if name == "logits" else network.giving_features


def _is_export(path: Path) -> bool:
    """Whether kilonet wrote an ONNX file. The producer's name follows the IR version, which takes two bytes."""
    return first_bytes(path)[2:].startswith(onnx.ModelProto(producer_name=_PRODUCER).SerializeToString())
