"""Where a file's bytes lie, and reading them."""

import errno
import os
import stat
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from kilonet.images.decoding import MAX_FILE_BYTES, BadImageError

_FAULTS_OF_THE_FILE = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP)
_ZIP_HEADER = struct.Struct("<8xH16xHH")  # method, and the lengths of the name and of the extra field


class StorageError(OSError):
    """A read failed through no fault of the input, so the job is worth another try."""


class Location(NamedTuple):
    """A whole file, or a member of an archive."""

    path: str
    offset: int = 0
    size: int = -1
    member: str = ""
    origin: str = ""  # the archive as its user knows it; `path` may be a converted or staged copy
    is_zipped: bool = False  # then `offset` is that of the member's header

    def __str__(self) -> str:
        return f"{self.origin}: {self.member}" if self.member else self.path

    def read(self) -> bytes:
        """Raises BadImageError only for what will be as wrong the next time, since such images are replaced."""
        try:
            # Without O_NONBLOCK, a pipe under an image's name would hang the reader.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return self._read(descriptor)
            finally:
                os.close(descriptor)
        except StorageError:
            raise
        except OSError as error:
            # With its folder gone too, it is the file system that has failed.
            if not self.member and error.errno in _FAULTS_OF_THE_FILE and os.access(Path(self.path).parent, os.X_OK):
                raise BadImageError(f"{self}: {error.strerror}") from None
            raise StorageError(f"{self.path}: cannot be read: {error.strerror}") from None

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
        is_deflated, name_bytes, extra_bytes = _ZIP_HEADER.unpack(header)
        start = self.offset + len(header) + name_bytes + extra_bytes
        if not is_deflated:
            return self._whole(os.pread(descriptor, self.size, start), self.size)
        # Deflate spends at most nine bits on a byte, and marks its own end.
        deflated = os.pread(descriptor, self.size + self.size // 8 + 1024, start)
        try:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, self.size)
        except zlib.error as error:
            raise BadImageError(f"{self}: cannot be unzipped: {error}") from None

    def _whole(self, content: bytes, size: int) -> bytes:
        if len(content) < size:
            raise StorageError(f"{self.path}: has been cut short since it was indexed")
        return content


def file_size(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0
