"""Tar shards in WebDataset's layout: a sample is KEY.jpg with KEY.cls, which holds its class index as text."""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.files import publishing
from kilonet.images.decoding import IMAGE_SUFFIXES
from kilonet_workers.data.classes import class_index
from kilonet_workers.data.forms.archives import Members
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.scan import SHARD_INFO, Scan
from kilonet_workers.data.location import Location
from kilonet_workers.data.split import Split

_MAX_LABEL_BYTES = 64


def has_labels(members: Members) -> bool:
    return any(name.lower().endswith(".cls") for name in members)


def index_shards(scan: Scan, source: str, shards: Sequence[Entry]) -> Split:
    """Reads the headers and labels, and none of the images."""
    for shard in shards:
        for image, label in samples_in(shard, scan.members(shard)):
            scan.builder.add(image.member, label, image)
    if not len(scan.builder):
        raise InputError(f"{shards[0]}: is empty: its split has no samples of a KEY.jpg with a KEY.cls")
    if missing := _missing(scan, {shard.name for shard in shards}):
        raise InputError(
            f"{source}: {len(missing)} of the shards that _info.json lists are missing, such as {missing[0]}; "
            "fetch them, or move _info.json away to use only the others"
        )
    return scan.builder.finish(source, f"{len(shards)} shard{'s' * (len(shards) > 1)}", scan.listed_classes())


def samples_in(shard: Entry, members: Members) -> Iterator[tuple[Location, int]]:
    images: dict[str, Location] = {}
    labels: dict[str, Location] = {}
    for name, location in members.items():
        folder, slash, base = name.rpartition("/")
        key = folder + slash + base.partition(".")[0]
        if name.lower().endswith(".cls"):
            labels[key] = location
        elif name.lower().endswith(IMAGE_SUFFIXES) and images.setdefault(key, location) is not location:
            raise InputError(f"{shard}: {images[key].member} and {location.member} are two images for one key")
    for key in sorted(images.keys() ^ labels.keys())[:1]:
        raise InputError(f"{shard}: sample '{key}' has no {f'label in {key}.cls' if key in images else 'image'}")
    for key, image in images.items():
        text = labels[key]._replace(size=min(labels[key].size, _MAX_LABEL_BYTES)).read().decode("utf-8-sig", "replace")
        yield image, class_index(text.strip(), str(labels[key]))


def write_shard(path: Path, samples: Iterable[tuple[str, bytes, int]]) -> None:
    """Takes each sample's key, image and label."""
    with publishing(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for key, image, label in samples:
            for suffix, content in (("jpg", image), ("cls", b"%d" % label)):
                header = tarfile.TarInfo(f"{key}.{suffix}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def _missing(scan: Scan, present: set[str]) -> list[str]:
    if info := scan.find(SHARD_INFO):
        # Other tools' files of this name have other layouts.
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            for described in json.loads(scan.read(info))["splits"].values():
                if not present.isdisjoint(described["filenames"]):
                    return sorted(set(described["filenames"]) - present)
    return []
