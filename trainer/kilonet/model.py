"""The Python API, for notebooks, debuggers and servers."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from kilonet.backends.selection import check_precision, gpu_for, open_backend
from kilonet.config.recipe import DEFAULT_MICRO_BATCH, Precision
from kilonet.errors import InputError, Use, raise_objections, suggestion
from kilonet.formats.exporting import export
from kilonet.formats.files import MAX_CLASSES
from kilonet.formats.opening import open_snapshot
from kilonet.formats.outputs import Outputs
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.rng import Purpose, sample_keys
from kilonet.graph.tensor import HostArray
from kilonet.images.decoding import ImageSource, open_image
from kilonet.images.transforms import validation_crop
from kilonet.optim.schedules import Course
from kilonet.runtime import self_test
from kilonet.runtime.replica import Predictions, Replica, Totals

Result = TypeVar("Result")


def load(
    model: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    device: str = "auto",
    *,
    precision: Precision | None = None,
    classes: int | None = None,
    which: str = "latest",
) -> "Model":
    """Opens a run directory, a safetensors file, hf:timm/NAME, or a model, recipe or cfg with its `weights`.

    Those last start untrained without weights, with `classes` classes: by default a cfg's own, or 1,000. Weights for
    another number of classes get a new classifier. Of a run directory's checkpoints, `which` takes the `latest`, the
    `best`, or the latest's `ema`.
    `device` is auto, cpu, cuda-emu, cuda for the thread's current GPU, or one such as cuda:1.
    """
    if classes is not None and not (isinstance(classes, Integral) and 2 <= classes <= MAX_CLASSES):
        raise InputError(f"classes: should be a whole number from 2 to {MAX_CLASSES:,}, not {classes!r}")
    if precision is not None and precision not in get_args(Precision):
        raise InputError(f"precision: '{precision}' is not known; {suggestion(str(precision), get_args(Precision))}")
    given, count = None if weights is None else Path(weights), classes and int(classes)
    snapshot = open_snapshot(os.fspath(model), given, which=which, may_be_untrained=True, classes=count)
    return Model(snapshot, device, precision, [Path(path).absolute() for path in (model, weights) if path])


class Model:
    """A network with its weights, on one device. Get one from `kilonet.load`. Threads may share it, and take turns."""

    def __init__(
        self, snapshot: Snapshot, device: str = "auto", precision: Precision | None = None, inputs: Sequence[Path] = ()
    ) -> None:
        gpu = gpu_for(device)
        self._on_device = gpu.as_current if gpu else nullcontext
        with self._on_device():
            backend = open_backend(device, precision or snapshot.recipe.inference_precision)
            check_precision(precision or "auto", on_cpu=backend.uses_host_memory)
            self_test.pass_once(backend)
            self._replica = Replica(snapshot.network, snapshot.recipe, backend)
            self._replica.load(snapshot.weights, snapshot.state)
        self._origin, self._inputs = replace(snapshot, weights={}, state={}), inputs
        self._turn = threading.Lock()
        # Adam corrects by the age of its state, and an export has none.
        self._state_began = 0 if snapshot.state else snapshot.step
        self.class_names = list(snapshot.class_names)
        self.display_names = list(snapshot.shown_names)
        self.preprocessing = snapshot.network.preprocessing
        self.device = backend.description
        self.step, self._images_counted = snapshot.step, snapshot.images_counted

    def __repr__(self) -> str:
        source = self._origin.network.source
        return f"<kilonet.Model {source}, {len(self.class_names)} classes, step {self.step}, on {self.device}>"

    def predict(self, images: Iterable[ImageSource] | ImageSource) -> HostArray:
        """(N, classes) probabilities for files or Pillow images, prepared as in validation."""
        is_several = isinstance(images, Iterable) and not isinstance(images, str | bytes)
        crop = validation_crop(self.preprocessing)
        sources: Iterable[ImageSource] = images if is_several else [images]  # type: ignore[assignment, list-item]
        pictures = (open_image(source, self.preprocessing.decoding) for source in sources)
        return self._scores(map(crop, pictures), self._replica.evaluate)

    def forward(self, x: ArrayLike) -> HostArray:
        """(N, classes) probabilities for preprocessed N,C,H,W images."""
        return self._scores(iter(self._channels_last(x)), self._replica.infer)

    def train_step(self, x: ArrayLike, labels: ArrayLike, *, lr: float | None = None) -> float:
        """One update on preprocessed N,C,H,W images, at the schedule's next rate or at `lr`. Returns the mean loss.

        The batch is cut into the recipe's micro-batches if those divide it, and is otherwise taken whole. A step that
        is interrupted is made either whole or not at all, and `step` tells which.
        """
        images, targets = self._channels_last(x), _as_array(labels, "labels")
        batch, classes = len(images), len(self.class_names)
        if batch == 0 or targets.shape != (batch,) or targets.dtype.kind not in "iu":
            raise InputError(f"labels: should be {batch} class indices, one for each image, and there must be some")
        if targets.min() < 0 or targets.max() >= classes:
            raise InputError(f"labels: should lie between 0 and {classes - 1}")
        if lr is not None and not (isinstance(lr, Real) and 0 <= lr <= np.finfo(np.float32).max):
            raise InputError(f"lr: should be a finite number that is not negative, not {lr!r}")
        raise_objections(self._origin.objections, Use.STEP)
        self._origin.network.check_trainable()
        # Signals interrupt only the main thread, so in another the step can end at a point of its own choosing.
        is_abandoned, remarks = threading.Event(), list[str]()
        with ThreadPoolExecutor(1, "kilonet-step") as thread:
            try:
                totals = thread.submit(self._in_turn, self._step, images, targets, lr, is_abandoned, remarks).result()
            finally:
                is_abandoned.set()
        assert totals
        for remark in remarks:
            warnings.warn(remark, stacklevel=2)
        return totals.loss

    def weights(self) -> dict[str, HostArray]:
        """Copies of the parameters and running statistics, by name, in PyTorch's layouts."""
        return self._in_turn(self._replica.weights)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Exports it as .safetensors, .onnx or .weights, by the suffix. The last comes with a .cfg.

        Without `force` it replaces only an earlier export, and not the one that the model was loaded from.
        """
        export(Path(path), self._in_turn(self._snapshot), Outputs(self._inputs, force=force, switch="force=True"))

    def _in_turn(self, work: Callable[..., Result], *arguments: object) -> Result:
        with self._turn, self._on_device():
            return work(*arguments)

    def _snapshot(self) -> Snapshot:
        score = self._origin.score if self.step == self._origin.step else None
        return replace(
            self._origin,
            weights=self._replica.weights(),
            step=self.step,
            images_counted=self._images_counted,
            score=score,
        )

    def _step(
        self, images: HostArray, targets: HostArray, lr: float | None, is_abandoned: threading.Event, remarks: list[str]
    ) -> Totals | None:
        recipe, batch = self._origin.recipe, len(images)
        # A recipe with a batch of one is set up for inference, so its micro-batch says nothing about training.
        micro_batches = batch // recipe.micro_batch if batch % recipe.micro_batch == 0 and recipe.batch > 1 else 1
        epoch, step_in_epoch = divmod(self.step, self._origin.steps_per_epoch or 1)
        keys = sample_keys(recipe.seed, epoch, step_in_epoch * batch + np.arange(batch), Purpose.DROPOUT)
        rate = self._next_rate(remarks) if lr is None else lr
        for part in np.split(np.arange(batch), micro_batches):
            self._replica.accumulate(images[part], targets[part], keys[part], batch)
            if is_abandoned.is_set():
                self._replica.zero_gradients()
                return None
        self._replica.update(rate, micro_batches, self.step + 1 - self._state_began)
        self.step += 1
        if self._images_counted is not None:
            self._images_counted += batch
        totals = self._replica.totals()
        if totals.updates_since_divergence:
            self._replica.forget_divergence()
            remarks.append("the loss or a gradient was not finite, so the weights were left as they were")
        return totals

    def _next_rate(self, remarks: list[str]) -> float:
        recipe, steps_per_epoch, step = self._origin.recipe, self._origin.steps_per_epoch, self.step + 1
        total = recipe.total_steps(steps_per_epoch) if steps_per_epoch else recipe.max_batches or math.inf
        if recipe.schedule.restarts_when_finished and self._origin.step >= total:
            step -= self._origin.step
            if step == 1:
                remarks.append("the weights have finished their schedule, so it starts again")
        elif not recipe.schedule.counts_in_updates and not steps_per_epoch:
            return recipe.peak_lr
        rate = recipe.schedule.lr(Course(recipe.peak_lr, steps_per_epoch or 0, total, recipe.seed), step)
        if step > total and not rate:
            raise InputError("lr: the schedule has ended at a rate of 0, so nothing would be learned; give lr=")
        if step == total + 1:
            remarks.append(f"the schedule has ended, so the rate stays at {rate:.3g}; pass lr= for another")
        return rate

    def _scores(self, images: Iterator[HostArray], score: Callable[[HostArray, HostArray], Predictions]) -> HostArray:
        scores = [np.empty((0, len(self.class_names)), np.float32)]
        size = DEFAULT_MICRO_BATCH
        while chunk := list(islice(images, size)):
            if len(scores) == 1:
                # Each batch size needs a program of its own, so sizes are kept to powers of two.
                size = 1 << (len(chunk) - 1).bit_length()
            padded = np.stack(chunk + chunk[-1:] * (size - len(chunk)))
            scores.append(self._in_turn(score, padded, np.zeros(size, np.int32)).scores[: len(chunk)])
        return np.concatenate(scores)

    def _channels_last(self, x: ArrayLike) -> HostArray:
        images, channels = _as_array(x, "x"), self.preprocessing.channels
        if images.ndim != 4 or images.shape[1] != channels or 0 in images.shape[2:] or images.dtype.kind != "f":
            raise InputError(
                f"x: should be floats of shape (N, {channels}, H, W), not {images.dtype} of shape {images.shape}"
            )
        return images.transpose(0, 2, 3, 1)


def _as_array(values: ArrayLike, name: str) -> HostArray:
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name}: cannot be read as one array: {error}") from None
