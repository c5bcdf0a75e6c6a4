"""Where a file's bytes lie, and reading them."""

import errno
import os
import stat
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kilonet.host.storage_faults import StorageError, retrying
from kilonet.images.decoding import MAX_FILE_BYTES, BadImageError

_FAULTS_OF_THE_FILE = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP)
_ZIP_HEADER = struct.Struct("<6xHH4xI8xHH")  # flags, method, CRC, and the lengths of the name and of the extra field
# A zip that was written as a stream has each CRC after its member, mostly behind a signature.
_CRC_FOLLOWS, _CRC_SIGNATURE = 1 << 3, b"PK\x07\x08"
_PAUSES_S = (0.1, 1.0)

Stamp = list[int]


def stamp_of(status: os.stat_result) -> Stamp:
    """It changes whenever the file does, and is the same on every node."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def changed(path: str) -> StorageError:
    """A new job indexes the data afresh, and so finds out whether it is still the run's."""
    return StorageError(
        f"{path}: has changed since the job began; run the command again to go on if it is the same data"
    )


class Location(NamedTuple):
    """A whole file, or a member of an archive."""

    path: str
    offset: int = 0
    size: int = -1  # of a whole file, as it was when it was indexed
    member: str = ""
    origin: str = ""  # the archive as its user knows it; `path` may be a converted or staged copy
    is_zipped: bool = False  # then `offset` is that of the member's header
    stamp: Stamp | None = None  # of the archive, when it was indexed
    opened_ns: int = 0  # when the job opened the split, after which a whole file may not be written

    def __str__(self) -> str:
        return f"{self.origin}: {self.member}" if self.member else self.path

    def read_piece(self, start: int, most: int) -> bytes:
        if self.is_zipped:
            return self.read()[start : start + most]
        size = min(most, self.size - start)
        return self._opening(lambda descriptor: os.pread(descriptor, size, self.offset + start))

    def read(self) -> bytes:
        return self._opening(self._read)

    def _opening(self, read: Callable[[int], bytes]) -> bytes:
        """Raises BadImageError only for what will be as wrong the next time, since such images are replaced."""

        def attempt() -> bytes:
            # Without O_NONBLOCK, a pipe under an image's name would hang the reader.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return read(descriptor)
            finally:
                self._close_unchanged(descriptor)

        try:
            return retrying(attempt, _PAUSES_S)
        except StorageError:
            raise
        except OSError as error:
            # With its folder gone too, it is the file system that has failed.
            if not self.member and error.errno in _FAULTS_OF_THE_FILE and os.access(Path(self.path).parent, os.X_OK):
                raise BadImageError(f"{self}: {error.strerror}") from None
            raise StorageError(f"{self.path}: cannot be read: {error.strerror}") from None

    def _close_unchanged(self, descriptor: int) -> None:
        """After the read, whatever came of it: bytes from another file may look like an image, or like a bad one."""
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if self.stamp and stamp_of(status) != self.stamp:
            raise changed(self.path)
        # A new link or mode moves only the ctime, and is no change.
        was_touched = 0 < self.opened_ns < status.st_ctime_ns
        if was_touched and (
            self.opened_ns < status.st_mtime_ns <= status.st_ctime_ns or file_size(status) != self.size
        ):
            raise changed(self.path)

    def _read(self, descriptor: int) -> bytes:
        size = self.size if self.member else file_size(os.fstat(descriptor))
        if size > MAX_FILE_BYTES:
            raise BadImageError(f"{self}: is larger than {MAX_FILE_BYTES:,} bytes, which is the limit")
        if not size:
            return b""
        if self.is_zipped:
            return self._unzip(descriptor)
        return self._whole(os.pread(descriptor, size, self.offset), size)

    def _unzip(self, descriptor: int) -> bytes:
        header = self._whole(os.pread(descriptor, _ZIP_HEADER.size, self.offset), _ZIP_HEADER.size)
        flags, is_deflated, crc, name_bytes, extra_bytes = _ZIP_HEADER.unpack(header)
        start = self.offset + len(header) + name_bytes + extra_bytes
        if is_deflated:
            # Deflate spends at most nine bits on a byte, and marks its own end.
            deflated, inflater = (
                os.pread(descriptor, self.size + self.size // 8 + 1024, start),
                zlib.decompressobj(-zlib.MAX_WBITS),
            )
            try:
                content, after = inflater.decompress(deflated, self.size + 1), inflater.unused_data
            except zlib.error as error:
                raise BadImageError(f"{self}: cannot be unzipped: {error}") from None
        else:
            content = self._whole(os.pread(descriptor, self.size, start), self.size)
            after = os.pread(descriptor, 8, start + self.size) if flags & _CRC_FOLLOWS else b""
        if flags & _CRC_FOLLOWS:
            crc = int.from_bytes(after.removeprefix(_CRC_SIGNATURE)[:4], "little")
        if zlib.crc32(content) != crc:
            raise BadImageError(f"{self}: fails its CRC, so the zip is damaged")
        return content

    def _whole(self, content: bytes, size: int) -> bytes:
        if len(content) < size:
            raise StorageError(f"{self.path}: has been cut short since it was indexed")
        return content


def file_size(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0
