"""Encodes NumPy's .npz file a piece at a time, so that its arrays need not fit in memory."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kilonet.graph.tensor import HostArray

_COMMENT = b"written by kilonet"


class ArrayInParts(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike
    parts: Iterable[HostArray]  # its values in order


class _Pipe(io.RawIOBase):
    """Keeps what is written until it is taken. It cannot seek, so zipfile puts each member's size after it."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, content: Any) -> int:
        self._pieces.append(bytes(content))
        return len(self._pieces[-1])

    def take(self) -> list[bytes]:
        pieces, self._pieces = self._pieces, []
        return pieces


def encoded_npz(arrays: Mapping[str, ArrayInParts]) -> Iterator[bytes]:
    """The file's bytes, which hold no pickle and no time of day."""
    with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:
        archive.comment = _COMMENT
        for name, (shape, dtype, parts) in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for part in parts:
                    member.write(part.astype(dtype, copy=False).tobytes())
                    yield from pipe.take()
    yield from pipe.take()


def arrays_in_own_npz(path: Path) -> list[str]:
    """The names of the arrays in a file that `encoded_npz` made, or none for any other file."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if archive.comment == _COMMENT:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    return []
