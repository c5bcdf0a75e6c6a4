"""Reads ImageNet's validation labels from the ILSVRC devkit, as a tar or unpacked."""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator

from kilonet.errors import InputError
from kilonet.host.text import numbered_lines
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.scan import DEVKIT_PARTS, DEVKITS, Scan, named

_MAX_PART_BYTES = 16 << 20
_DEPTH = 2  # as in ILSVRC2012_devkit_t12/data/meta.mat

Part = tuple[str, bytes]  # its name for messages, and its content


def read_devkit(scan: Scan) -> tuple[str, list[str], set[str]] | None:
    """Returns the ground-truth file's name, the wnid of each validation image in order, and all classes' wnids.

    Returns None if there is no devkit near the split.
    """
    parts = [part for entry in scan.sidecars for part in _parts(scan, entry, _DEPTH, named([entry], DEVKITS) != [])]
    truth = next((part for part in parts if part[0].lower().endswith("truth.txt")), None)
    synsets = next((part for part in parts if not part[0].lower().endswith("truth.txt")), None)
    if truth is None:
        return None
    if synsets is None:
        raise InputError(f"{truth[0]}: holds the devkit's own IDs, so it needs meta.mat or map_clsloc.txt beside it")
    wnids = _from_matlab(*synsets) if synsets[0].lower().endswith(".mat") else _from_map(*synsets)
    by_line = []
    for number, line in numbered_lines(truth[1], truth[0]):
        if line not in wnids:
            raise InputError(f"{truth[0]}, line {number}: '{line[:40]}' is not a class ID of {synsets[0]}")
        by_line.append(wnids[line])
    return truth[0], by_line, set(wnids.values())


def _parts(scan: Scan, entry: Entry, depth: int, is_devkit: bool) -> Iterator[Part]:
    """Yields the devkit's files that matter, from a file, a folder or a tar."""
    if named([entry], DEVKIT_PARTS):
        yield str(entry), scan.read(entry)
    elif is_devkit and entry.is_folder and depth:
        for inner in scan.listing(entry):
            yield from _parts(scan, inner, depth - 1, is_devkit)
    elif is_devkit and entry.has_suffix((".tar", ".tar.gz", ".tgz")):
        packed = io.BytesIO(scan.read(entry))
        try:
            with tarfile.open(fileobj=packed) as archive:
                for member in archive:
                    if member.size > _MAX_PART_BYTES:
                        raise InputError(f"{entry}: {member.name} is larger than {_MAX_PART_BYTES:,} bytes")
                    name = member.name.rpartition("/")[2]
                    is_part = member.isreg() and re.fullmatch(rf"(?!\.)({DEVKIT_PARTS})", name, re.IGNORECASE)
                    if is_part and (file := archive.extractfile(member)):
                        yield f"{entry}: {member.name}", file.read()
        except (OSError, EOFError, tarfile.TarError, zlib.error):
            raise InputError(f"{entry}: not a complete tar file; download it again") from None


def _from_matlab(name: str, content: bytes) -> dict[str, str]:
    """Maps the devkit's class IDs to wnids. Synsets with children are WordNet's ancestors, and not classes."""
    from scipy.io import loadmat

    try:
        synsets = loadmat(io.BytesIO(content), simplify_cells=True)["synsets"]
        return {str(int(s["ILSVRC2012_ID"])): str(s["WNID"]) for s in synsets if not s.get("num_children")}
    except Exception as error:  # SciPy's reader raises many types
        raise InputError(f"{name}: not the meta.mat of ILSVRC2012's devkit ({type(error).__name__}: {error})") from None


def _from_map(name: str, content: bytes) -> dict[str, str]:
    wnids = {}
    for number, line in numbered_lines(content, name):
        if not (fields := re.match(r"(\S+)\s+(\d+)(?!\S)", line)):
            raise InputError(f"{name}, line {number}: should hold a wnid, an ID and a name")
        wnids[fields[2]] = fields[1]
    return wnids
