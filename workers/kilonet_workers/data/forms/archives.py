"""Lists the members of a tar or zip file. None is ever extracted, so no name can lead outside the cache."""

import gzip
import logging
import os
import posixpath
import tarfile
import zipfile
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from kilonet.errors import InputError
from kilonet.host.cache import cache_folder
from kilonet.host.progress import progress
from kilonet_workers.data.cache import converted
from kilonet_workers.data.forms.entries import MAX_DEPTH, Entry, is_clutter
from kilonet_workers.data.forms.names import GZIP_SUFFIXES, as_file_name
from kilonet_workers.data.location import Location

logger = logging.getLogger(__name__)

# Photographs hardly shrink, and a tar's padding by about ten times.
_MAX_EXPANSION = 200
_EXPANDED_BYTES_ALWAYS_ALLOWED = 256 << 20
_CHUNK_BYTES = 1 << 20
_MAX_NAME_LENGTH = 4096
# Lustre would suggest megabytes, to be read for every header.
_HEADER_BUFFER_BYTES = 4096

_UTF8_FLAG = 1 << 11


class Members(dict[str, Location]):
    """An archive's files by name. If a name repeats, the last file wins, as it would when unpacking."""

    def __init__(self) -> None:
        self.repeated: list[str] = []


def check_regular(file: Entry) -> None:
    """Raises InputError unless it is a regular file, as opening a pipe would block for ever."""
    if not file.location.member and not Path(file.path).is_file():
        problem = "is not a regular file" if Path(file.path).exists() else "is a broken link"
        raise InputError(f"{file}: {problem}. Put the file itself in its place")


def members_of(archive: Entry) -> Members:
    """Lists an archive's files in order, without clutter or a leading "./". A gzipped tar is converted first."""
    check_regular(archive)
    where = archive.location
    if where.member and (where.is_zipped or not archive.has_suffix(".tar")):
        raise InputError(f"{archive}: only a plain tar inside a tar can be read in place; unpack {where.origin}")
    if archive.has_suffix(".zip"):
        found = _zip_members(where.path)
    elif archive.has_suffix(GZIP_SUFFIXES):
        found = _tar_members(Location(str(converted(where.path, partial(_gunzip, where.path)))), str(archive))
    else:
        found = _tar_members(where, str(archive))
    members = Members()
    for location in found:
        parts = [part for part in location.member.split("/") if part not in ("", ".")]
        if len(parts) > 2 * MAX_DEPTH or len(location.member) > _MAX_NAME_LENGTH:
            limits = f"{2 * MAX_DEPTH} folders deep or {_MAX_NAME_LENGTH} characters long"
            raise InputError(f"{archive}: the name of {location.member[:60]}... is more than {limits}")
        if parts and not any(map(is_clutter, parts)):
            if (name := "/".join(parts)) in members:
                members.repeated.append(name)
            members[name] = location
    return members


def as_folder(archive: Entry, members: Members) -> Entry:
    """Builds a tree of entries from an archive's flat list of members."""
    root = Entry(archive.stem, archive.location, True, {})
    for path, location in members.items():
        *folders, name = path.split("/")
        inside = root.members
        for depth, folder in enumerate(folders, start=1):
            assert inside is not None
            if folder not in inside or not inside[folder].is_folder:
                inside[folder] = Entry(folder, location._replace(member="/".join(folders[:depth])), True, {})
            inside = inside[folder].members
        assert inside is not None
        inside[name] = Entry(name, location._replace(member=path))
    return root


def _tar_members(where: Location, shown: str) -> list[Location]:
    origin = where.origin or shown
    try:
        with Path(where.path).open("rb", _HEADER_BUFFER_BYTES) as file:
            end = where.offset + where.size if where.member else os.fstat(file.fileno()).st_size
            file.seek(where.offset)
            with tarfile.open(fileobj=file, mode="r:") as archive:
                headers = archive.getmembers()
            # tarfile takes a cut or damaged header for the end of the archive, which really is a block of zeros.
            file.seek(archive.offset)
            if archive.offset >= end or file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or damaged")
    except (OSError, tarfile.TarError) as error:
        raise InputError(f"{shown}: not a complete, uncompressed tar file: {error}") from None
    files = [header for header in headers if not header.isdir()]
    sizes = (header.size if header.isreg() and not header.issparse() else 0 for header in files)
    found = [
        Location(where.path, header.offset_data, size, header.name, origin)
        for header, size in zip(files, sizes, strict=True)
    ]
    index_by_name = {posixpath.normpath(header.name): index for index, header in enumerate(files)}
    for index, header in enumerate(files):
        if header.islnk() or header.issym():
            start = posixpath.dirname(header.name) if header.issym() else ""
            if (target := index_by_name.get(posixpath.normpath(posixpath.join(start, header.linkname)))) is not None:
                found[index] = found[target]._replace(member=header.name)
    return found


def _zip_members(path: str) -> list[Location]:
    try:
        with zipfile.ZipFile(path) as archive:
            files = [info for info in archive.infolist() if not info.is_dir()]
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not a complete zip file: {error}") from None
    for info in files:
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{path}: {info.filename} is encrypted, or compressed by another method than deflate")
    return [
        Location(path, info.header_offset, info.file_size, _zip_name(info).replace("\\", "/"), path, True)
        for info in files
    ]


def _zip_name(info: zipfile.ZipInfo) -> str:
    """A member's name. Info-ZIP and macOS write UTF-8 without the flag, which zipfile then reads as code page 437."""
    if not info.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return as_file_name(info.filename.encode("cp437").decode())
    return as_file_name(info.filename)


def _gunzip(path: str, copy: BinaryIO) -> None:
    logger.info(f"{path} is gzipped, which allows no random access, so it is converted once into {cache_folder()}")
    size = Path(path).stat().st_size
    with progress(f"converting {Path(path).name}", size) as advance, Path(path).open("rb") as file:
        expanded, position = gzip.GzipFile(fileobj=file), 0
        while True:
            try:
                chunk = expanded.read(_CHUNK_BYTES)
            except (OSError, EOFError, zlib.error) as error:
                raise InputError(f"{path}: not a complete gzip file: {error}") from None
            if not chunk:
                return
            copy.write(chunk)
            advance(file.tell() - position)
            position = file.tell()
            if copy.tell() > max(_MAX_EXPANSION * position, _EXPANDED_BYTES_ALWAYS_ALLOWED):
                raise InputError(f"{path}: expands more than {_MAX_EXPANSION} times, which is the limit; unpack it")
