"""Writes a model for other tools, in the format that the file's suffix names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kilonet.darknet.files.export import export_darknet
from kilonet.errors import InputError, suggestion
from kilonet.formats.outputs import Outputs
from kilonet.formats.snapshot import Snapshot, encoded_export, is_export

ONNX_OUTPUTS = ("probabilities", "logits", "features")


def export(path: Path, snapshot: Snapshot, outputs: Outputs, onnx_outputs: Sequence[str] | None = None) -> list[Path]:
    """Writes the snapshot as .safetensors, .onnx or .weights, and returns the files that it wrote.

    `onnx_outputs` are some of ONNX_OUTPUTS, each alone or with commas between them. The default is the probabilities.
    """
    if onnx_outputs is not None and path.suffix.lower() != ".onnx":
        raise InputError(f"{path}: only an .onnx file has outputs to choose; leave them out")
    match path.suffix.lower():
        case ".safetensors":
            outputs.write({path: encoded_export(replace(snapshot, state={}, environment={}))}, is_export)
        case ".onnx":
            _export_onnx(path, snapshot, outputs, _output_names(onnx_outputs or ONNX_OUTPUTS[:1]))
        case ".weights":
            return export_darknet(path, snapshot, outputs)
        case _:
            raise InputError(f"{path}: the name should end in .safetensors, .onnx or .weights, which kilonet can write")
    return [path]


def _output_names(given: Sequence[str]) -> list[str]:
    names = [name.strip().lower() for name in (given if isinstance(given, str) else ",".join(given)).split(",")]
    for name in names:
        if name not in ONNX_OUTPUTS:
            raise InputError(f"outputs: '{name}' is not known; {suggestion(name, ONNX_OUTPUTS)}")
    return names


def _export_onnx(path: Path, snapshot: Snapshot, outputs: Outputs, names: Sequence[str]) -> None:
    try:
        from kilonet.formats.onnx import export_onnx
    except ModuleNotFoundError:
        raise InputError(f"{path}: writing it needs onnx; pip install '.[onnx]'") from None
    export_onnx(path, snapshot, outputs, names)
