"""Writes a model for other tools, in the format that the file's suffix names."""

from dataclasses import replace
from pathlib import Path

from kilonet.darknet.files.export import export_darknet
from kilonet.errors import InputError
from kilonet.formats.outputs import Outputs
from kilonet.formats.snapshot import Snapshot, encoded_export, is_export


def export(path: Path, snapshot: Snapshot, outputs: Outputs) -> list[Path]:
    """Writes the snapshot as .safetensors, .onnx or .weights, and returns the files that it wrote."""
    match path.suffix.lower():
        case ".safetensors":
            outputs.write({path: encoded_export(replace(snapshot, state={}, environment={}))}, is_export)
        case ".onnx":
            _export_onnx(path, snapshot, outputs)
        case ".weights":
            return export_darknet(path, snapshot, outputs)
        case _:
            raise InputError(f"{path}: the name should end in .safetensors, .onnx or .weights, which kilonet can write")
    return [path]


def _export_onnx(path: Path, snapshot: Snapshot, outputs: Outputs) -> None:
    try:
        from kilonet.formats.onnx import export_onnx
    except ModuleNotFoundError:
        raise InputError(f"{path}: writing it needs onnx; pip install '.[onnx]'") from None
    export_onnx(path, snapshot, outputs)
