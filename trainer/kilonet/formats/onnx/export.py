"""The file: the graph of inference, with a free batch dimension, and what a user of it must know as metadata."""

import json
from dataclasses import asdict
from pathlib import Path

import onnx
from onnx import helper

from kilonet.errors import InputError
from kilonet.formats.files import publish
from kilonet.formats.onnx.nodes import Builder, translate
from kilonet.formats.snapshot import Snapshot
from kilonet.release import VERSION

# Old enough for most runtimes.
_OPSET, _IR_VERSION = 17, 8
_MAX_BYTES = 2**31 - 2**26


def export_onnx(path: Path, snapshot: Snapshot) -> None:
    network = snapshot.network
    if sum(4 * values.size for values in snapshot.weights.values()) > _MAX_BYTES:
        raise InputError(f"{path}: the weights pass 2 GB, which is the limit of one ONNX file")
    graph = network.trace(1, training=False, raw=False)
    builder = Builder(snapshot.weights, {graph.images: "images"})
    for op in graph.ops:
        translate(op, builder)
    builder.nodes.append(helper.make_node("Identity", [builder.values[graph.scores]], ["probabilities"]))
    height, width, channels = network.preprocessing.shape
    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", channels, height, width])
    scores = helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", network.classes])
    model = helper.make_model(
        helper.make_graph(builder.nodes, "kilonet", [images], [scores], list(builder.constants.values())),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="kilonet",
        producer_version=VERSION,
    )
    metadata = {
        "class_names": snapshot.class_names,
        "display_names": snapshot.shown_names,
        "preprocessing": asdict(network.preprocessing),
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    publish(path, model.SerializeToString())
