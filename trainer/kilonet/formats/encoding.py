"""Writes the bytes of a safetensors file, and computes the checksum that checkpoints carry.

safetensors's own writer orders the metadata at random and copies every tensor first. Here equal states give equal
files, and a background thread can write the arrays without a copy and without holding the GIL.
"""

import json
import zlib
from collections.abc import Mapping

from kilonet.graph.tensor import HostArray, round_up


def encode(tensors: Mapping[str, HostArray], metadata: Mapping[str, str]) -> list[bytes | memoryview]:
    """The file's content as a list of buffers. The tensors must be contiguous float32, and are not copied."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    names, end = sorted(tensors), 0
    for name in names:
        start, end = end, end + tensors[name].nbytes
        header[name] = {"dtype": "F32", "shape": tensors[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    return [len(text).to_bytes(8, "little"), text, *(tensors[name].data for name in names)]


def checksum(tensors: Mapping[str, HostArray], metadata: Mapping[str, str]) -> str:
    """The CRC-32 of the metadata and of the tensors' names and values, in hexadecimal."""
    value = zlib.crc32(json.dumps(dict(metadata), sort_keys=True).encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].data, zlib.crc32(name.encode(), value))
    return f"{value:08x}"
