"""Writes each image's features to an .npz file, as `kilonet embed` does."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import IO

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import index_names, is_stream, naming_write_errors
from kilonet.formats.outputs import Outputs
from kilonet.graph.tensor import HostArray, ceil_div
from kilonet_workers.data.ambiguity import AmbiguousDataError
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.indexing import NoSuchSplitError
from kilonet_workers.data.forms.names import TRAIN, VALIDATION, SplitAliases
from kilonet_workers.data.label_sets import NO_LABEL
from kilonet_workers.data.loading.bad_images import max_tolerated
from kilonet_workers.data.loading.loader import Batch
from kilonet_workers.data.source import DataSource
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job, JobInputError
from kilonet_workers.evaluation.batches import good_rows, in_order
from kilonet_workers.evaluation.inference import Inference, InferenceRequest
from kilonet_workers.evaluation.npz import ArrayInParts, arrays_in_own_npz, encoded_npz
from kilonet_workers.run.same_inputs import open_same_validation

logger = logging.getLogger(__name__)

_ARRAYS = ["features", "files", "labels", "classes"]
_ROWS_AT_ONCE = 1024


class SplitName(StrEnum):
    TRAIN = "train"
    VAL = "val"


_WANTED: dict[SplitName | None, list[SplitAliases]] = {
    SplitName.TRAIN: [TRAIN],
    SplitName.VAL: [VALIDATION],
    None: [VALIDATION, TRAIN],
}


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequest(InferenceRequest):
    data: Path
    out: Path
    split: SplitName | None = None  # by default the validation split, or failing that the only one


def embed(job: Job, request: EmbeddingRequest) -> tuple[int, int]:
    """Writes the file, and returns the shape of its features. All ranks call this together."""
    out, outputs = request.out, Outputs([*request.model.files, request.data], force=request.force)
    job.on_first(lambda: _check_output(out, outputs))
    inference = Inference(job, request, "embed")
    body = job.on_all(lambda: inference.snapshot.network.giving_features)
    split = open_same_validation(job, request.data, lambda: _open_split(request, inference.snapshot.class_names))
    inference.log_device()
    if job.is_first:
        logger.info(f"embedding the {len(split):,} images of {split.source}, as {split.form}")
    is_read, bad_count = np.ones(len(split), bool), 0
    # The file starts with the number of rows, which is known only once every image has been read.
    with (
        job.on_all(lambda: _scratch_file(out if job.is_first else None)) as scratch,
        inference.running(len(split)) as (replica, loader),
    ):

        def features_of(batch: Batch) -> tuple[HostArray, dict[int, str]]:
            no_labels = np.zeros(loader.micro_batch, np.int32)
            return replica.infer(batch.images, no_labels, body).scores[good_rows(batch)], batch.bad

        for features, bad in in_order(job.comm, replica, loader, split, features_of, "embedding"):
            is_read[list(bad)], bad_count = False, bad_count + len(bad)
            if job.is_first:
                for index in sorted(bad):
                    logger.warning(f"{bad[index]}; it is left out")
                with naming_write_errors(out):
                    scratch.write(features.astype(np.float32, copy=False).tobytes())
            _refuse_too_many_bad(split, bad_count, inference.snapshot.recipe.max_bad_share)
        arrays = _arrays(split, np.flatnonzero(is_read), scratch, body.classes)
        job.on_first(lambda: outputs.write({out: encoded_npz(arrays)}, _is_embedding))
    return len(split) - bad_count, body.classes


def _check_output(out: Path, outputs: Outputs) -> None:
    if out.suffix.lower() != ".npz" and not is_stream(out):
        raise InputError(f"{out}: the name should end in .npz, which is the format that embed writes")
    outputs.check(out, _is_embedding)


def _is_embedding(path: Path) -> bool:
    return arrays_in_own_npz(path) == _ARRAYS


def _scratch_file(out: Path | None) -> IO[bytes]:
    """A file without a name on the output's disk, because the usual temporary folder may be small."""
    return tempfile.TemporaryFile(dir=out.resolve().parent if out and not is_stream(out) else None)


def _refuse_too_many_bad(split: Split, bad_count: int, share: float) -> None:
    if bad_count == len(split):
        raise JobInputError(f"{split.source}: none of its {len(split):,} images can be read")
    if bad_count > max_tolerated(len(split), share):
        raise JobInputError(
            f"{split.source}: {bad_count:,} of its {len(split):,} images have been bad so far, which is past "
            f"max_bad_share ({share:g}). Repair or remove them, or raise that key; `kilonet data check` lists them all"
        )


def _arrays(split: Split, rows: HostArray, scratch: IO[bytes], width: int) -> dict[str, ArrayInParts]:
    parts = np.array_split(rows, ceil_div(len(rows), _ROWS_AT_ONCE))

    def features() -> Iterator[HostArray]:
        scratch.seek(0)
        return (np.frombuffer(scratch.read(4 * width * len(part)), np.float32) for part in parts)

    def files() -> Iterator[HostArray]:
        return (np.array([str(split.location(index)) for index in part.tolist()]) for part in parts)

    classes = np.array(split.classes.names, str)
    if split.is_multi_label:
        labels = ArrayInParts((len(rows), len(classes)), np.uint8, map(split.multi_hot, parts))
    else:
        labels = ArrayInParts((len(rows),), np.int64, [split.labels[rows]])
    return {
        "features": ArrayInParts((len(rows), width), np.float32, features()),
        "files": ArrayInParts((len(rows),), np.result_type(*{part.dtype for part in files()}), files()),
        "labels": labels,
        "classes": ArrayInParts(classes.shape, classes.dtype, [classes]),
    }


def _open_split(request: EmbeddingRequest, model_names: tuple[str, ...]) -> Split:
    source = DataSource(request.data)
    *first_choices, last = [(aliases, is_root) for is_root in (False, True) for aliases in _WANTED[request.split]]
    with source.adding_advice():
        for aliases, is_root in first_choices:
            with suppress(NoSuchSplitError):
                return _open(source, aliases, is_root, model_names)
        return _open(source, *last, model_names)


def _open(source: DataSource, aliases: SplitAliases, root_may_be_split: bool, model_names: tuple[str, ...]) -> Split:
    """Opens a split with its labels, or else with NO_LABEL for every image and no classes."""
    try:
        split = source.open(aliases, root_may_be_split=root_may_be_split)
    except AmbiguousDataError as error:
        if isinstance(error, NoSuchSplitError) or not error.ambiguity.about_layout:
            raise
        split = source.open(aliases, root_may_be_split=root_may_be_split, needs_labels=False)
        samples = split.samples._replace(labels=np.full(len(split), NO_LABEL))
        split = replace(split, samples=samples, classes=Classes(), form=f"{split.form} without labels")
    else:
        split = _with_shared_classes(source, split, model_names, is_training=aliases is TRAIN)
    source.refuse(split.provenance.ambiguities)
    return split


def _with_shared_classes(source: DataSource, split: Split, model_names: tuple[str, ...], *, is_training: bool) -> Split:
    """Numbers the classes as the model does, or else as the training split does, so that two splits' labels agree."""
    if model_names != index_names(len(model_names)):
        with suppress(InputError):
            relabelled = split.labelled_as(model_names)
            if split.classes.names and not relabelled.provenance.ambiguities:
                return relabelled
    if not is_training:
        with suppress(InputError):
            return split.labelled_as(source.open(TRAIN).class_names())
    return replace(split, classes=Classes(split.class_names()))
