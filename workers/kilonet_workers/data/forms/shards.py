"""Reads and writes WebDataset tar shards: a sample is KEY.jpg with KEY.cls, which holds its class index as text.

In a multi-label split it holds any number of indices, with spaces between them.
"""

import io
import json
import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.files import open_atomically
from kilonet_workers.data.forms.archives import Members
from kilonet_workers.data.forms.class_lists import class_list
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.labels import Labels
from kilonet_workers.data.forms.names import READ_SUFFIXES, describe_kinds, kind_of
from kilonet_workers.data.forms.patterns import pattern_of
from kilonet_workers.data.forms.scan import CLASS_LISTS, SHARD_INFO, Scan
from kilonet_workers.data.location import Location
from kilonet_workers.data.split import Split

_MAX_LABEL_BYTES = 1 << 17


def has_labels(members: Members) -> bool:
    return any(name.lower().endswith(".cls") for name in members)


def index_shards(scan: Scan, source: str, shards: Sequence[Entry], is_chosen: bool = False) -> Split:
    """Indexes shards from their tar headers and labels, without reading any image.

    With `is_chosen`, the user picked them by a pattern, so none counts as missing.
    """
    labels = Labels(scan, class_list(scan, CLASS_LISTS))
    for shard in shards:
        for image, label, text in _samples_in(shard, scan.members(shard)):
            scan.builder.add(image.member, labels.number(text, label), image)
    if not len(scan.builder):
        kinds = describe_kinds(Counter(kind_of(name) for name in scan.members(shards[0]))) or "nothing"
        raise InputError(f"{shards[0]}: holds {kinds}, and its split has no samples of a KEY.jpg with a KEY.cls")
    if not is_chosen:
        flag_missing_shards(scan, shards, _listed_but_missing(scan, {shard.name for shard in shards}))
    form = "1 shard" if len(shards) == 1 else f"{len(shards)} shards"
    labels.flag_several_labels()
    return labels.finish(source, form, "the shards' .cls members", "index")


def flag_missing_shards(scan: Scan, shards: Sequence[Entry], listed: Sequence[str] = ()) -> None:
    """Flags missing shards: those that are `listed`, or that a name such as 00000-of-00294 implies."""
    first, counts = shards[0], Counter(total for shard in shards for total in re.findall(r"-of-(\d{1,9})", shard.name))
    if listed:
        problem = f"{len(listed)} of the shards that _info.json lists beside {first} are missing, such as {listed[0]}"
    elif short := [total for total, count in counts.items() if count < int(total)]:
        problem = f"only {counts[short[0]]} of {int(short[0])} files like {first} are there"
    else:
        return
    name = pattern_of([shard.name for shard in shards])
    pattern = posixpath.join(posixpath.dirname(scan.tree.relative(first)), name if "*" in name else f"{name}*")
    scan.flag_ambiguity(f"{problem}. Fetch the others, or use only these", {scan.split_name: pattern})


def _samples_in(shard: Entry, members: Members) -> Iterator[tuple[Location, Location, str]]:
    """Yields each sample's image, the member that holds its label, and the label's text."""
    if members.repeated:
        raise InputError(
            f"{shard}: repeats {members.repeated[0]}. Write it again, with a key of its own for each sample"
        )
    images: dict[str, Location] = {}
    labels: dict[str, Location] = {}
    for name, location in members.items():
        folder, slash, base = name.rpartition("/")
        key = folder + slash + base.partition(".")[0]
        if name.lower().endswith(".cls"):
            labels[key] = location
        elif name.lower().endswith(READ_SUFFIXES) and images.setdefault(key, location) is not location:
            raise InputError(f"{shard}: {images[key].member} and {location.member} are two images for one key")
    if unpaired := images.keys() ^ labels.keys():
        key = min(unpaired)
        missing = f"label in {key}.cls" if key in images else "image"
        raise InputError(f"{shard}: sample '{key}' has no {missing}")
    for key, image in images.items():
        text = labels[key]._replace(size=min(labels[key].size, _MAX_LABEL_BYTES)).read().decode("utf-8-sig", "replace")
        yield image, labels[key], text.strip()


def write_shard(path: Path, samples: Iterable[tuple[str, bytes, list[int]]]) -> None:
    """Writes a shard atomically, from each sample's key, encoded image and labels."""
    with open_atomically(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for key, image, labels in samples:
            for suffix, content in (("jpg", image), ("cls", b" ".join(b"%d" % label for label in labels))):
                header = tarfile.TarInfo(f"{key}.{suffix}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def _listed_but_missing(scan: Scan, present: set[str]) -> list[str]:
    """The shards that _info.json lists for this split, and that are not present."""
    if info := scan.find(SHARD_INFO):
        # Other tools' files of this name have other layouts.
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            for described in json.loads(scan.read(info))["splits"].values():
                if not present.isdisjoint(described["filenames"]):
                    return sorted(set(described["filenames"]) - present)
    return []
