"""Opens the shards that `kilonet data pack` wrote. Their index keeps the samples' original names and order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kilonet.errors import InputError
from kilonet_workers.data.builder import size_of
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.scan import CLASS_LIST, named
from kilonet_workers.data.index_file import read_index, write_index
from kilonet_workers.data.location import Location, stamp_of
from kilonet_workers.data.split import Archive, Provenance, Split

PLAN_FILE = "pack.json"
INFO_FILE = "_info.json"


def index_path(folder: Path, split_name: str) -> Path:
    return folder / f"{split_name}.index.npz"


def write_pack_index(path: Path, split: Split) -> None:
    """Writes a pack's index without any absolute path, so that the folder can be moved."""
    sizes = [size_of(Location(archive.path)) for archive in split.archives]
    archives = tuple(Archive(Path(archive.path).name, "") for archive in split.archives)
    write_index(path, replace(split, source="", archives=archives), sizes)


def open_packed(shards: Sequence[Entry], sidecars: Sequence[Entry]) -> Split | None:
    """Opens a split from its pack's index, with no scan. Returns None if the shards are not a pack's."""
    first = shards[0]
    if not (first.has_suffix(".tar") and first.split_alias and named(sidecars, r"pack\.json")):
        return None
    folder = Path(first.location.path).parent
    path = index_path(folder, first.split_alias)
    if not (folder / PLAN_FILE).exists():
        return None
    if not path.exists():
        raise InputError(f"{folder}: its packing has not finished; run the same `kilonet data pack` command again")
    split, sizes = read_index(path)
    paths = [str(folder / Path(archive.path).name) for archive in split.archives]
    remedy = f"Copy or pack it again, or remove {PLAN_FILE} to read the shards as they now are"
    for shard, size in zip(paths, sizes, strict=True):
        if (found := size_of(Location(shard))) != size:
            problem = "is missing" if found is None else f"has {found:,} bytes and was packed with {size:,}"
            raise InputError(f"{shard}: {problem}. {remedy}")
    if added := {shard.location.path for shard in shards}.difference(paths):
        raise InputError(
            f"{min(added)}: is not part of this pack. Move it away, or remove {PLAN_FILE} to read all shards"
        )
    files = [*paths, *(str(folder / name) for name in (path.name, PLAN_FILE, CLASS_LIST, INFO_FILE))]
    archives = tuple(Archive(shard, shard) for shard in paths)
    provenance = Provenance(labels=str(path), files=files)
    stamps = {shard: stamp_of(Path(shard).stat()) for shard in paths}
    return replace(split, source=str(folder), archives=archives, provenance=provenance, is_packed=True, stamps=stamps)
