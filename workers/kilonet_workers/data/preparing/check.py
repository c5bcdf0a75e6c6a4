"""`kilonet data check`: decodes every image of a data set, and summarises what it finds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from kilonet.graph.tensor import HostArray
from kilonet.host.progress import progress
from kilonet_workers.data.label_sets import label_counts
from kilonet_workers.data.loading.pool import Pool
from kilonet_workers.data.preparing.tasks import DIGEST_BYTES, CheckTask, in_chunks
from kilonet_workers.data.split import Split


@dataclass(frozen=True)
class SizeRange:
    """The minimum, median and maximum of the images' widths or heights."""

    least: int
    median: int
    most: int


@dataclass(frozen=True)
class SplitReport:
    """The statistics of one split. The field names of these three classes are keys of the command's JSON."""

    source: str
    form: str
    labels: str  # where the labels came from
    images: int  # including the bad ones
    per_class: dict[str, int]
    labels_per_image: list[int] | None  # how many images have 0, 1, 2, ... labels; None unless it is multi-label
    imbalance: float  # the largest class over the smallest that has images
    bytes: int
    width: SizeRange | None  # None if every image is bad
    height: SizeRange | None
    kinds: dict[str, int]  # by format and mode


@dataclass(frozen=True)
class Report:
    """The result of checking a data set."""

    classes: tuple[str, ...]
    splits: dict[str, SplitReport]
    problems: dict[str, str]  # by file
    in_both_splits: list[tuple[str, str]]  # pairs of identical files, as (training, validation)


def check(splits: Mapping[str, Split], pool: Pool) -> Report:
    classes = next(iter(splits.values())).class_names()
    reports, digests = {}, {}
    problems: dict[str, str] = {}
    for name, split in splits.items():
        reports[name], digests[name], found = _check_split(name, split, classes, pool)
        problems |= found
    return Report(classes, reports, problems, _in_both(splits, digests) if len(splits) == 2 else [])


def _check_split(
    name: str, split: Split, classes: tuple[str, ...], pool: Pool
) -> tuple[SplitReport, HostArray, dict[str, str]]:
    """Returns the split's report, each file's digest (empty for a bad image), and each bad file's problem."""
    sizes, digests = np.zeros((len(split), 2), np.int32), np.zeros(len(split), f"S{DIGEST_BYTES}")
    kinds: Counter[str] = Counter()
    problems = {}
    with progress(f"decoding the {name} split", len(split)) as advance:
        results = pool.map(map(CheckTask, in_chunks(split, np.arange(len(split)))))
        for index, found in enumerate(chain.from_iterable(results)):
            if isinstance(found, str):
                file = str(split.location(index))
                problems[file] = found.removeprefix(f"{file}: ")
            else:
                (width, height, kind), digests[index] = found
                sizes[index] = width, height
                kinds[kind] += 1
            advance(1)
    counts = split.class_counts(len(classes))
    good = sizes[sizes[:, 0] > 0]
    widths, heights = (
        SizeRange(*map(int, np.percentile(side, [0, 50, 100]))) if len(good) else None for side in good.T
    )
    report = SplitReport(
        source=split.source,
        form=split.form,
        labels=split.provenance.labels,
        images=len(split),
        per_class=dict(zip(classes, counts.tolist(), strict=True)),
        labels_per_image=label_counts(split.labels) if split.is_multi_label else None,
        imbalance=float(counts.max() / counts[counts > 0].min()),
        bytes=int(split.samples.sizes.sum(dtype=np.int64)),
        width=widths,
        height=heights,
        kinds=dict(kinds.most_common()),
    )
    return report, digests, problems


def _in_both(splits: Mapping[str, Split], digests: Mapping[str, HostArray]) -> list[tuple[str, str]]:
    """Each validation file that has a duplicate in training, as (training file, validation file)."""
    known, first_indices = np.unique(digests["train"], return_index=True)
    shared = np.flatnonzero(np.isin(digests["val"], known) & (digests["val"] != b""))
    copies = first_indices[np.searchsorted(known, digests["val"][shared])]
    return [
        (str(splits["train"].location(copy)), str(splits["val"].location(index)))
        for copy, index in zip(copies.tolist(), shared.tolist(), strict=True)
    ]
