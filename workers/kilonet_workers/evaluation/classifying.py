"""Finds the likeliest classes of image files, as `kilonet predict` does."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import is_stream
from kilonet.graph.tensor import HostArray
from kilonet.host.storage_faults import raise_if_transient
from kilonet.host.text import read_limited
from kilonet.images.decoding import MAX_FILE_BYTES
from kilonet_workers.data.builder import SplitBuilder
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.entries import MAX_DEPTH, Entry, on_disk
from kilonet_workers.data.forms.names import IMAGE_SUFFIXES, describe_kinds, kind_of
from kilonet_workers.data.loading.loader import Batch
from kilonet_workers.data.location import Location
from kilonet_workers.distributed.job import Job
from kilonet_workers.evaluation.batches import in_order
from kilonet_workers.evaluation.inference import Inference

logger = logging.getLogger(__name__)


class Classified(NamedTuple):
    """An image's likeliest classes, or the problem that kept it from being read."""

    image: str  # as the user named it, or its folder
    classes: Sequence[int] = ()
    probabilities: Sequence[float] = ()
    problem: str = ""


class ImageFile(NamedTuple):
    name: str  # as the user named it, or its folder
    path: str = ""  # absolute, so that every rank finds it
    problem: str = ""


@dataclass
class _Finder:
    """Lists the images that arguments name. A pipe is copied to a file, which lasts until `cleanup` closes."""

    cleanup: ExitStack
    skipped: Counter[str] = field(default_factory=Counter)

    def images_at(self, argument: str) -> list[ImageFile]:
        if not argument:  # as from an unset variable, which Path would take for the current folder
            raise InputError("an IMAGE argument is empty; write . for the current folder")
        path = Path(argument)
        try:
            path.stat()
        except OSError as error:
            raise_if_transient(error)
            return [ImageFile(argument, problem=f"{argument}: {error.strerror}")]
        if is_stream(path):
            copy = self.cleanup.enter_context(NamedTemporaryFile())  # noqa: SIM115
            Path(copy.name).write_bytes(read_limited(path, MAX_FILE_BYTES, "an image"))
            return [ImageFile(argument, copy.name)]
        if not path.is_dir():
            return [ImageFile(argument, str(path.resolve()))]  # a loader's /dev/stdin is another file
        if not (found := list(self._below(on_disk(path), MAX_DEPTH))):
            raise InputError(f"{argument}: holds no image files, and nor do the folders in it")
        return found

    def _below(self, folder: Entry, depth: int) -> Iterator[ImageFile]:
        for entry in folder.listing():
            if entry.has_suffix(IMAGE_SUFFIXES):
                yield ImageFile(entry.path, str(Path(entry.path).absolute()))
            elif not entry.is_folder:
                self.skipped[kind_of(entry.name)] += 1
            elif not depth:
                raise InputError(f"{entry}: lies more than {MAX_DEPTH} folders deep; a link may lead in a circle")
            elif not entry.links_to_ancestor:
                yield from self._below(entry, depth - 1)


def find_images(arguments: Sequence[str], cleanup: ExitStack) -> list[ImageFile]:
    """The files, and in each folder's place all the images below it, sorted by name."""
    finder = _Finder(cleanup)
    found = [image for argument in arguments for image in finder.images_at(argument)]
    if finder.skipped:
        logger.info(f"skipping what is not named as an image: {describe_kinds(finder.skipped)}")
    return found


def classify(
    job: Job, inference: Inference, images: Sequence[ImageFile], top: int, task: str | None
) -> Iterator[Classified]:
    """Yields each image's `top` classes, in order. All ranks iterate over it together, and get the same.

    `task` names the progress bar, if there is to be one.
    """
    results = _classified(job, inference, [image for image in images if not image.problem], top, task)
    for image in images:
        yield Classified(image.name, problem=image.problem) if image.problem else next(results)
    yield from results  # there are no more, but that ends the loader


def _classified(
    job: Job, inference: Inference, images: Sequence[ImageFile], top: int, task: str | None
) -> Iterator[Classified]:
    if not images:
        return
    builder = SplitBuilder()
    for image in images:
        builder.add(image.path, 0, Location(image.path))
    split = builder.finish("the images", "files", Classes())
    with inference.running(len(split)) as (replica, loader):

        def likeliest(batch: Batch) -> tuple[HostArray, HostArray, HostArray, dict[int, str]]:
            scores = replica.evaluate(batch.images, batch.labels).scores
            best = np.argsort(-scores, kind="stable")[:, :top]
            return batch.sampled.indices, best, np.take_along_axis(scores, best, axis=1), batch.bad

        for indices, best, probabilities, bad in in_order(job.comm, replica, loader, split, likeliest, task):
            for row, index in enumerate(indices.tolist()):
                name, path, _ = images[index]
                if index in bad:
                    yield Classified(name, problem=name + bad[index].removeprefix(path))
                else:
                    yield Classified(name, best[row].tolist(), probabilities[row].tolist())
