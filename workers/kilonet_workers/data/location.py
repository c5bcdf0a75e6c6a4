"""The location of a file's bytes, on disk or inside an archive, and how they are read."""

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

# These are the fault of one file, where any other error is the file system's.
_BAD_FILE_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP)
_ZIP_HEADER = struct.Struct("<6xHH4xI8xHH")  # flags, method, CRC, and the lengths of the name and of the extra field
# A zip that was written as a stream has each CRC after its member, usually after a signature.
_CRC_FOLLOWS, _CRC_SIGNATURE = 1 << 3, b"PK\x07\x08"
_PAUSES_S = (0.1, 1.0)

Stamp = list[int]  # a file's [size, mtime_ns, ctime_ns]


def stamp_of(status: os.stat_result) -> Stamp:
    """A file's stamp, which changes whenever the file does, and is the same on every node."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def changed_error(path: str) -> StorageError:
    """The error for a file that changed under a job. The next job rebuilds the index and compares the data."""
    return StorageError(
        f"{path}: has changed since the job began; if it is the same data, run the command again to resume"
    )


class Location(NamedTuple):
    """Where to read one file: either a loose file, which is a file of its own on disk, or a member of an archive."""

    path: str
    offset: int = 0
    size: int = -1  # for a loose file, its size when it was indexed
    member: str = ""  # its name in the archive; empty for a loose file
    origin: str = ""  # the archive's original path; `path` may be a converted or staged copy
    is_zipped: bool = False  # then `offset` is that of the member's header
    stamp: Stamp | None = None  # of the archive, when it was indexed
    opened_ns: int = 0  # when the job opened the split, after which a loose file must not change

    def __str__(self) -> str:
        return f"{self.origin}: {self.member}" if self.member else self.path

    def read_piece(self, start: int, max_bytes: int) -> bytes:
        if self.is_zipped:
            return self.read()[start : start + max_bytes]
        size = min(max_bytes, self.size - start)
        return self._with_open_file(lambda descriptor: os.pread(descriptor, size, self.offset + start))

    def read(self) -> bytes:
        return self._with_open_file(self._read)

    def _with_open_file(self, read: Callable[[int], bytes]) -> bytes:
        """Opens the file and calls `read` on its descriptor, retrying after transient storage faults.

        Raises BadImageError only for a fault that will be the same next time, since training replaces such images. Any
        other is a StorageError.
        """

        def attempt() -> bytes:
            # Without O_NONBLOCK, a pipe under an image's name would hang the reader.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return read(descriptor)
            finally:
                self._close_and_check(descriptor)

        try:
            return retrying(attempt, _PAUSES_S)
        except StorageError:
            raise
        except OSError as error:
            # With its folder gone too, it is the file system that has failed.
            if not self.member and error.errno in _BAD_FILE_ERRNOS and os.access(Path(self.path).parent, os.X_OK):
                raise BadImageError(f"{self}: {error.strerror}") from None
            raise StorageError(f"{self.path}: cannot be read: {error.strerror}") from None

    def _close_and_check(self, descriptor: int) -> None:
        """Closes the file, and raises StorageError if it has changed since it was indexed.

        This follows every read, even a failed one: another file's bytes may look like a good image or like a bad one.
        """
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if self.stamp and stamp_of(status) != self.stamp:
            raise changed_error(self.path)
        # A new hard link or mode changes only the ctime, which does not count.
        was_touched = 0 < self.opened_ns < status.st_ctime_ns
        if was_touched and (
            self.opened_ns < status.st_mtime_ns <= status.st_ctime_ns or file_size(status) != self.size
        ):
            raise changed_error(self.path)

    def _read(self, descriptor: int) -> bytes:
        size = self.size if self.member else file_size(os.fstat(descriptor))
        if size > MAX_FILE_BYTES:
            raise BadImageError(f"{self}: is larger than {MAX_FILE_BYTES:,} bytes, which is the limit")
        if not size:
            return b""
        if self.is_zipped:
            return self._unzip(descriptor)
        return self._check_length(os.pread(descriptor, size, self.offset), size)

    def _unzip(self, descriptor: int) -> bytes:
        header = self._check_length(os.pread(descriptor, _ZIP_HEADER.size, self.offset), _ZIP_HEADER.size)
        flags, is_deflated, crc, name_bytes, extra_bytes = _ZIP_HEADER.unpack(header)
        start = self.offset + len(header) + name_bytes + extra_bytes
        if is_deflated:
            # Deflate spends at most nine bits on a byte, and marks its own end.
            deflated = os.pread(descriptor, self.size + self.size // 8 + 1024, start)
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            try:
                content, after = inflater.decompress(deflated, self.size + 1), inflater.unused_data
            except zlib.error as error:
                raise BadImageError(f"{self}: cannot be unzipped: {error}") from None
        else:
            content = self._check_length(os.pread(descriptor, self.size, start), self.size)
            after = os.pread(descriptor, 8, start + self.size) if flags & _CRC_FOLLOWS else b""
        if flags & _CRC_FOLLOWS:
            crc = int.from_bytes(after.removeprefix(_CRC_SIGNATURE)[:4], "little")
        if zlib.crc32(content) != crc:
            raise BadImageError(f"{self}: fails its CRC, so the zip is damaged")
        return content

    def _check_length(self, content: bytes, size: int) -> bytes:
        if len(content) < size:
            raise StorageError(f"{self.path}: has been cut short since it was indexed")
        return content


def file_size(status: os.stat_result) -> int:
    """The size of a regular file, or 0 for a pipe, a device or a folder."""
    return status.st_size if stat.S_ISREG(status.st_mode) else 0
