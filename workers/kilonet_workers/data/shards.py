"""Tar shards in WebDataset's layout: a sample is KEY.jpg with KEY.cls, which holds its class index as text."""

import io
import tarfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import MAX_CLASSES, publish, read_class_names
from kilonet_workers.data.folders import is_image_name
from kilonet_workers.data.split import Split, is_clutter, name_array

CLASS_LIST = "classes.txt"
_MAX_LABEL_BYTES = 64


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    label: int


def index_shards(root: Path, shards: Sequence[Path]) -> Split:
    """Reads the headers and labels, and none of the images. A class list in `root` names the indices."""
    names: list[str] = []
    rows: list[tuple[int, int, int, int]] = []
    for number, shard in enumerate(shards):
        for member in _scan(shard):
            names.append(member.name)
            rows.append((number, member.offset, member.size, member.label))
    if not rows:
        raise InputError(f"{shards[0]}: is empty: its split has no samples of a KEY.jpg with a KEY.cls")
    table = np.array(rows, np.int64)
    split = Split(root, name_array(names), table[:, 3].astype(np.int32), None, tuple(shards), table[:, :3])
    class_list = next((path for path in root.iterdir() if path.name.lower() == CLASS_LIST), None)
    return split.labelled_as(_distinct_names(class_list)) if class_list else split


def write_shard(path: Path, samples: Iterable[tuple[str, bytes, int]]) -> None:
    """Takes each sample's key, JPEG bytes and label."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for key, jpeg, label in samples:
            for suffix, data in (("jpg", jpeg), ("cls", b"%d" % label)):
                header = tarfile.TarInfo(f"{key}.{suffix}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    publish(path, content.getvalue())


def _distinct_names(path: Path) -> tuple[str, ...]:
    names = read_class_names(path)
    if not names:
        raise InputError(f"{path}: is empty; it should name one class a line")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path}: names '{name}' {count} times, and classes are matched by name")
    return names


def _scan(shard: Path) -> list[_Member]:
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, int] = {}
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = archive.getmembers()
            # tarfile takes a cut or damaged header for the end of the archive, which really is a block of zeros.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or damaged")
            for member in members:
                parts = [part for part in member.name.split("/") if part not in ("", ".")]
                if member.isdir() or not parts or any(map(is_clutter, parts)):
                    continue
                key = "/".join([*parts[:-1], parts[-1].partition(".")[0]])
                if member.name.lower().endswith(".cls"):
                    file.seek(member.offset_data)
                    labels[key] = _label(file.read(min(member.size, _MAX_LABEL_BYTES)), f"{shard}: {member.name}")
                elif is_image_name(member.name) and images.setdefault(key, member) is not member:
                    raise InputError(f"{shard}: {images[key].name} and {member.name} are two images for one key")
    except (OSError, tarfile.TarError) as error:
        raise InputError(f"{shard}: not a whole, uncompressed tar file: {error}") from None
    for key in sorted(images.keys() ^ labels.keys())[:1]:
        raise InputError(f"{shard}: sample '{key}' has no {f'label in {key}.cls' if key in images else 'image'}")
    return [_Member(image.name, image.offset_data, image.size, labels[key]) for key, image in images.items()]


def _label(content: bytes, name: str) -> int:
    text = content.decode("utf-8-sig", "replace").strip()
    if not text.isdecimal() or int(text) >= MAX_CLASSES:
        raise InputError(f"{name}: should hold a class index from 0 to {MAX_CLASSES - 1}, not {text!r}")
    return int(text)
