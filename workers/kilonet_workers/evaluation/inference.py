"""Opens a stored model on all ranks, ready to run. `eval`, `predict` and `embed` share this."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kilonet.backends.selection import DeviceName, inference_precision
from kilonet.config.choices import validation_crop
from kilonet.config.recipe import DEFAULT_MICRO_BATCH
from kilonet.formats.opening import open_snapshot, with_labels
from kilonet.formats.runs import Which
from kilonet.formats.snapshot import Snapshot
from kilonet.runtime.replica import Replica
from kilonet_workers.data.loading.loader import Loader, open_loader
from kilonet_workers.distributed.job import Job
from kilonet_workers.evaluation.overrides import with_overrides

logger = logging.getLogger(__name__)


class StoredModel(NamedTuple):
    """A MODEL argument, with the options that choose its weights and name its classes."""

    model: str
    weights: Path | None = None
    which: Which = Which.LATEST
    labels: Path | None = None

    @property
    def files(self) -> list[Path | None]:
        """The inputs that an output file must not replace."""
        return [Path(self.model), self.weights, self.labels]

    def open(self, *, matches_data: bool = False) -> Snapshot:
        snapshot = open_snapshot(self.model, self.weights, which=self.which)
        return with_labels(snapshot, self.labels, matches_data=matches_data) if self.labels else snapshot


@dataclass(frozen=True, kw_only=True)
class InferenceRequest:
    """The arguments that the three commands share, apart from those that start the ranks."""

    model: StoredModel
    overrides: Sequence[str] = ()  # each is KEY=VALUE
    device: str = DeviceName.AUTO
    workers: int | None = None
    threads: int | None = None
    gpu_transforms: bool = True
    force: bool = False  # whether an output may replace a file of another kind


class Inference:
    """A stored model with a command's overrides, and this rank's device. All ranks make and use one together."""

    def __init__(self, job: Job, request: InferenceRequest, command: str) -> None:
        self._job, self._request = job, request
        self.stored = job.on_first(lambda: request.model.open(matches_data=command == "eval"))
        self.snapshot, self.given = job.on_all(lambda: with_overrides(self.stored, request.overrides, command))
        precision = self.given.get("precision") or job.on_all(
            lambda: inference_precision(request.device, self.stored.recipe, self.stored.environment)
        )
        self._backend = job.open_backend(request.device, precision, request.threads, request.workers)

    def log_device(self) -> None:
        """Says which device `auto` has chosen."""
        if self._job.is_first and self._request.device == DeviceName.AUTO:
            logger.info(f"running on {self._backend.description}")

    @contextmanager
    def running(self, images: int) -> Iterator[tuple[Replica, Loader]]:
        """Puts the weights on the device, and starts the loader's processes for a pass over that many images."""
        # A run's own size reproduces its validation bitwise. A cfg's may be 1, or more than fits.
        is_known = self.snapshot.steps_per_epoch or "micro_batch" in self.given
        micro_batch = min(self.snapshot.recipe.micro_batch if is_known else DEFAULT_MICRO_BATCH, images)
        network, request = self.snapshot.network, self._request
        replica = Replica(network, self.snapshot.recipe, self._backend)
        replica.load(self.snapshot.weights)
        crops = [validation_crop(network.preprocessing)]
        with open_loader(
            self._job, micro_batch, crops, self._backend, request.workers, request.gpu_transforms
        ) as loader:
            yield replica, loader
