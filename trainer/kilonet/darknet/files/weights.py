"""Darknet's .weights: a header, and then float32 arrays in layer order, with no names or shapes."""

import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from kilonet.darknet.cfg.parser import Cfg
from kilonet.errors import InputError
from kilonet.formats.files import Pieces
from kilonet.graph.tensor import HostArray
from kilonet.layers import BatchNorm, Connected, Convolution, Layer
from kilonet.network.network import Network

_VERSION = struct.Struct("<3i")
_WRITTEN_VERSION = 0, 2, 0
_NAMES = re.compile(r".*\.(weights|backup|conv\.\d+)", re.IGNORECASE)
_NORM_PARTS = ("weight", "running_mean", "running_var")


class Header(NamedTuple):
    """What the start of a .weights file says."""

    nbytes: int
    seen: int  # the images that the weights were trained on
    transposes_connected: bool


class Weights(NamedTuple):
    """The content of a .weights file, under kilonet's tensor names."""

    tensors: dict[str, HostArray]
    seen: int
    is_partial: bool  # it ends after a layer that is not the last


class _Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    is_transposed: bool = False


def is_named_as_weights(path: Path) -> bool:
    return bool(_NAMES.fullmatch(path.name))


def _stored_names(layer: Layer, name: str) -> list[str]:
    """The names of a layer's tensors, in the file's order."""
    if isinstance(layer, BatchNorm):
        return [f"{name}.{part}" for part in _NORM_PARTS]
    if not isinstance(layer, Convolution | Connected):
        return []
    if not layer.batch_norm:
        return [f"{name}.bias", f"{name}.weight"]
    bias, *norm = (f"{layer.norm_name or f'{name}.bn'}.{part}" for part in ("bias", *_NORM_PARTS))
    return [bias, *norm, f"{name}.weight"] if isinstance(layer, Convolution) else [bias, f"{name}.weight", *norm]


def encoded_weights(arrays: Iterable[HostArray], seen: int) -> Pieces:
    header = _VERSION.pack(*_WRITTEN_VERSION) + (seen % 2**64).to_bytes(8, "little")
    return [header, *(np.ascontiguousarray(values, "<f4").data for values in arrays)]


def read_weights(path: Path, networks: Sequence[Network], cfg: Cfg, seed: int) -> Weights:
    """Reads the file for the first of the networks that its length fits. The format has nothing else to check."""
    try:
        with path.open("rb") as file:
            header, size = _read_header(file, path), path.stat().st_size
            layouts = [list(_layout(network, cfg, header)) for network in networks]
            ends = [list(accumulate(map(_nbytes, layout), initial=header.nbytes))[1:] for layout in layouts]
            for network, layout, layer_ends in zip(networks, layouts, ends, strict=True):
                if size == layer_ends[-1] or (size > header.nbytes and size in layer_ends):
                    held = layout if size == layer_ends[-1] else layout[: layer_ends.index(size) + 1]
                    tensors = {array.name: _read_array(file, array) for arrays in held for array in arrays}
                    return Weights(_completed(tensors, network, cfg, seed), header.seen, size < layer_ends[-1])
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    raise length_error(path, networks[0], ends[0][-1], "It is cut short, or belongs to another cfg")


def length_error(path: Path, network: Network, needed_bytes: int, advice: str) -> InputError:
    return InputError(f"{path}: has {path.stat().st_size} bytes, but {network.source} needs {needed_bytes}. {advice}")


def whole_bytes(path: Path, network: Network, cfg: Cfg) -> int:
    """The length that the file would have with every layer."""
    with path.open("rb") as file:
        header = _read_header(file, path)
    return header.nbytes + sum(map(_nbytes, _layout(network, cfg, header)))


def _read_header(file: BinaryIO, path: Path) -> Header:
    major, minor, _ = _VERSION.unpack(file.read(_VERSION.size).ljust(_VERSION.size, b"\x02"))
    # The first files began with the learning rate, momentum and decay, whose bits are large as integers.
    is_oldest = major > 1000 or minor > 1000
    seen_bytes = 8 if major * 10 + minor >= 2 and major < 1000 and minor < 1000 else 4
    return Header(_VERSION.size + seen_bytes, int.from_bytes(file.read(seen_bytes), "little"), is_oldest)


def _layout(network: Network, cfg: Cfg, header: Header) -> Iterator[list[_Array]]:
    """Yields, for each layer, the arrays that the file holds."""
    for index, (layer, keys) in enumerate(zip(cfg.layers, cfg.file_keys, strict=True)):
        name, arrays = layer.name_at(index), []
        for tensor in [] if keys.dontload else _stored_names(layer, name):
            rows, *rest = network.parameters[tensor].file_shape
            if keys.dontloadscales and not (rest or tensor.endswith(".bias") or isinstance(layer, BatchNorm)):
                continue
            if isinstance(layer, Convolution):
                arrays.append(_Array(tensor, (min(keys.numload or rows, rows), *rest), keys.flipped))
            else:
                arrays.append(_Array(tensor, (rows, *rest), header.transposes_connected))
        yield arrays


def _nbytes(arrays: list[_Array]) -> int:
    return sum(4 * math.prod(array.shape) for array in arrays)


def _read_array(file: BinaryIO, array: _Array) -> HostArray:
    values = np.fromfile(file, "<f4", math.prod(array.shape))
    return (values.reshape(-1, array.shape[0]).T.copy() if array.is_transposed else values).reshape(array.shape)


def _completed(tensors: dict[str, HostArray], network: Network, cfg: Cfg, seed: int) -> dict[str, HostArray]:
    """Adds what Darknet leaves at its initial value: the filters past `numload`, and a [batchnorm]'s bias."""
    for name, values in tensors.items():
        if len(values) < network.parameters[name].file_shape[0]:
            tensors[name] = np.concatenate([values, network.initial_tensor(name, seed)[len(values) :]])
    for index, layer in enumerate(cfg.layers):
        if isinstance(layer, BatchNorm) and (scale := tensors.get(f"{layer.name_at(index)}.weight")) is not None:
            tensors[f"{layer.name_at(index)}.bias"] = np.zeros_like(scale)
    return tensors
