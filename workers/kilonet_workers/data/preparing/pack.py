"""`kilonet data pack`: writes a data set as WebDataset shards with an index.

Each shard is written atomically, so an interrupted pack can resume.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import encoded_class_names, naming_write_errors, remove_unfinished, write_atomically
from kilonet.formats.migrations import PACK_VERSION, NewerFormatError, current_pack
from kilonet.graph.rng import Purpose, sample_keys
from kilonet.graph.tensor import HostArray, ceil_div
from kilonet.host.progress import Advance, progress
from kilonet.images.preprocessing import Decoding
from kilonet_workers.data.builder import with_digests
from kilonet_workers.data.cache import exclusive
from kilonet_workers.data.forms.archives import members_of
from kilonet_workers.data.forms.entries import on_disk
from kilonet_workers.data.forms.packed import INFO_FILE, PLAN_FILE, index_path, write_pack_index
from kilonet_workers.data.forms.scan import CLASS_LIST
from kilonet_workers.data.forms.shards import write_shard
from kilonet_workers.data.loading.pool import Pool
from kilonet_workers.data.preparing.tasks import PackTask, in_chunks
from kilonet_workers.data.split import Archive, Split
from kilonet_workers.distributed.job import Job

logger = logging.getLogger(__name__)

# As timm and Hugging Face name the splits.
_SHARD_SPLIT_NAMES = {"train": "train", "val": "validation"}
_SHARD_PREFIX = "images-"


@dataclass(frozen=True)
class Settings:
    """The options of `data pack`. pack.json stores them under these names."""

    resize: int | None
    quality: int
    shard_images: int
    decoding: Decoding | None  # None means that of the pack being resumed, or else "viewer"


class _Shard(NamedTuple):
    path: Path
    split: Split
    indices: HostArray  # which are also the samples' keys


def pack(job: Job, splits: Mapping[str, Split], out: Path, settings: Settings, pool: Pool) -> int:
    """Packs the splits into `out`, and returns the number of shards. All ranks must call this together."""
    by_name = {_SHARD_SPLIT_NAMES[name]: split for name, split in splits.items()}
    shards = {split_name: _plan(split_name, split, out, settings.shard_images) for split_name, split in by_name.items()}
    all_shards = list(chain.from_iterable(shards.values()))
    job.on_first(lambda: _check(out, by_name, settings))  # before the lease creates anything in `out`
    # A second job waits here, and then finds nothing left to do. Not flock, as that job may be on other nodes.
    with exclusive(out / ".pack") if job.is_first else nullcontext():
        settings = job.on_first(lambda: _begin(out, by_name, settings))
        missing = job.on_first(lambda: [number for number, shard in enumerate(all_shards) if not shard.path.exists()])
        if job.is_first and 0 < len(missing) < len(all_shards):
            logger.info(f"resuming: {len(all_shards) - len(missing)} of {len(all_shards)} shards are there already")
        assigned = [all_shards[number] for number in missing[job.comm.rank :: job.comm.size]]
        job.on_all(lambda: _write(assigned, settings, pool, shows_progress=job.is_first))
        job.on_first(lambda: _finish(out, shards, rewrite=bool(missing)))
    return len(all_shards)


def _plan(split_name: str, split: Split, out: Path, shard_images: int) -> list[_Shard]:
    """Divides a split's samples among shards."""
    # Readers that stream shards shuffle only a few at a time, so those must each hold a mixture of classes.
    order = np.arange(len(split))
    order = np.argsort(sample_keys(0, 0, order, Purpose.SHUFFLE)) if split_name == "train" else order
    count = ceil_div(len(split), shard_images)
    digits = max(len(str(count - 1)), 4)
    pieces = enumerate(np.array_split(order, count))
    stem = f"{_SHARD_PREFIX}{split_name}"
    return [_Shard(out / f"{stem}-{number:0{digits}d}.tar", split, indices) for number, indices in pieces]


def _check(out: Path, splits: Mapping[str, Split], settings: Settings) -> Settings:
    """Refuses an `out` that is neither empty nor a pack of the same images and settings. Returns those, completed."""
    # The folder is listed first, because a job that is starting here writes pack.json before any other file.
    is_occupied = out.exists() and (not out.is_dir() or on_disk(out).listing())
    earlier = _stored_plan(out / PLAN_FILE)
    settings = replace(settings, decoding=settings.decoding or earlier.get("decoding", "viewer"))
    encoded_class_names(next(iter(splits.values())).classes.names, out / CLASS_LIST)  # refuses them before the work
    if earlier:
        plan = _plan_to_store(splits, settings)
        if key := next((key for key in plan if earlier.get(key) != plan[key]), None):
            change = "other images" if key == "sources" else f"{key} {earlier.get(key)}, not {plan[key]}"
            raise InputError(f"{out}: was packed with {change}; choose another folder, or remove this one")
        return settings
    for split in splits.values():
        if out.resolve().is_relative_to(Path(split.source).resolve()) and not split.archives:
            raise InputError(f"{out}: lies inside {split.source}, where it would count as a class; choose another")
    if is_occupied:
        raise InputError(f"{out}: is not an empty folder, nor a pack to resume; choose another")
    return settings


def _begin(out: Path, splits: Mapping[str, Split], settings: Settings) -> Settings:
    """Writes pack.json for a new pack, and returns the completed settings. The caller holds the lease."""
    settings = _check(out, splits, settings)  # again, as another job may have had the lease first
    indexes = (index_path(out, split_name).name for split_name in splits)
    remove_unfinished(out, PLAN_FILE, _SHARD_PREFIX, INFO_FILE, CLASS_LIST, *indexes)
    if not (out / PLAN_FILE).exists():
        with naming_write_errors(out):
            out.mkdir(parents=True, exist_ok=True)
        plan = {"format_version": PACK_VERSION} | _plan_to_store(splits, settings)
        write_atomically(out / PLAN_FILE, json.dumps(plan).encode() + b"\n")
    return settings


def _plan_to_store(splits: Mapping[str, Split], settings: Settings) -> dict[str, Any]:
    return {**asdict(settings), "sources": {split_name: split.digests for split_name, split in splits.items()}}


def _stored_plan(path: Path) -> dict[str, Any]:
    try:
        return current_pack(json.loads(path.read_bytes()), str(path)) if path.exists() else {}
    except NewerFormatError:
        raise
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path}: was not written by `kilonet data pack`; choose another folder") from None


def _write(shards: Sequence[_Shard], settings: Settings, pool: Pool, shows_progress: bool) -> None:
    pieces = (piece for shard in shards for piece in in_chunks(shard.split, shard.indices))
    assert settings.decoding
    tasks = (PackTask(piece, settings.resize, settings.quality, settings.decoding) for piece in pieces)
    images = chain.from_iterable(pool.map(tasks))

    def samples(shard: _Shard, advance: Advance) -> Iterator[tuple[str, bytes, list[int]]]:
        for index, (image, problem) in zip(shard.indices.tolist(), islice(images, len(shard.indices)), strict=True):
            if problem:
                logger.warning(f"{problem}; it is packed as it is")
            yield f"{index:08d}", image, shard.split.labels_of(index)
            advance(1)

    with progress("packing", sum(len(shard.indices) for shard in shards), shown=shows_progress) as advance:
        for shard in shards:
            write_shard(shard.path, samples(shard, advance))


def _finish(out: Path, shards: Mapping[str, Sequence[_Shard]], rewrite: bool) -> None:
    """Writes the metadata, and last of all the indexes, which mark the pack as finished."""
    if not rewrite and all(index_path(out, split_name).exists() for split_name in shards):
        return
    described = {
        split_name: {
            "name": split_name,
            "num_samples": len(split_shards[0].split),
            "filenames": [shard.path.name for shard in split_shards],
            "shard_lengths": [len(shard.indices) for shard in split_shards],
        }
        for split_name, split_shards in shards.items()
    }
    write_atomically(out / INFO_FILE, json.dumps({"splits": described}, indent=1).encode() + b"\n")
    if names := next(iter(shards.values()))[0].split.classes.names:
        write_atomically(out / CLASS_LIST, encoded_class_names(names, out / CLASS_LIST))
    for split_name, split_shards in shards.items():
        write_pack_index(index_path(out, split_name), _as_packed(split_shards))


def _as_packed(shards: Sequence[_Shard]) -> Split:
    """The index of the written shards.

    The samples keep their names and order, so training on a pack without --resize is bitwise identical to training on
    its source.
    """
    source = shards[0].split
    numbers = np.zeros(len(source), np.min_scalar_type(-1 - len(shards)))
    offsets, sizes = np.zeros(len(source), np.int64), np.zeros(len(source), np.int32)
    with progress("indexing the shards", len(shards)) as advance:
        for number, shard in enumerate(shards):
            members = members_of(on_disk(shard.path))
            for index in shard.indices.tolist():
                if not (image := members.get(f"{index:08d}.jpg")):
                    raise InputError(f"{shard.path}: is not the shard that was packed; remove it and pack again")
                numbers[index], offsets[index], sizes[index] = number, image.offset, image.size
            advance(1)
    samples = source.samples._replace(archive_numbers=numbers, offsets=offsets, sizes=sizes)
    archives = tuple(Archive(str(shard.path), str(shard.path)) for shard in shards)
    form = "1 packed shard" if len(shards) == 1 else f"{len(shards)} packed shards"
    packed = replace(source, form=form, samples=samples, folder="", member_prefix="", archives=archives, warnings=())
    return replace(packed, content_digest=with_digests(packed).content_digest)
