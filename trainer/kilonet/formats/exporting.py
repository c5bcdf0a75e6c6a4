"""Writes a model for other tools, in the format that the file's suffix names."""

from dataclasses import replace
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.darknet.export import export_darknet
from kilonet.formats.pretrained import warn
from kilonet.formats.snapshot import Snapshot, write_checkpoint


def export(path: Path, snapshot: Snapshot) -> list[Path]:
    """Returns the files that it wrote."""
    match path.suffix.lower():
        case ".safetensors":
            if snapshot.recipe.blurpool:
                warn(
                    "it blurs before its strides, which torchvision's and timm's models would leave out; ONNX does not"
                )
            # Other tools may edit an export, and would leave a checksum stale.
            write_checkpoint(path, replace(snapshot, state={}, environment={}), with_checksum=False)
        case ".onnx":
            _export_onnx(path, snapshot)
        case ".weights":
            return export_darknet(path, snapshot)
        case _:
            raise InputError(f"{path}: the name should end in .safetensors, .onnx or .weights, which kilonet can write")
    return [path]


def _export_onnx(path: Path, snapshot: Snapshot) -> None:
    try:
        from kilonet.formats.onnx.export import export_onnx
    except ModuleNotFoundError:
        raise InputError(f"{path}: writing it needs onnx; pip install '.[onnx]'") from None
    export_onnx(path, snapshot)
