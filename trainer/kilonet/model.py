"""The Python API, for notebooks, debuggers and servers."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from kilonet.backends.selection import gpu_for, inference_precision, open_backend
from kilonet.config.choices import validation_crop
from kilonet.config.recipe import DEFAULT_MICRO_BATCH, Precision
from kilonet.errors import InputError, RecipeUse, raise_problems, suggestion
from kilonet.formats.criteria import with_criterion
from kilonet.formats.exporting import export
from kilonet.formats.files import MAX_CLASSES
from kilonet.formats.opening import open_snapshot
from kilonet.formats.outputs import Outputs
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.rng import Purpose, sample_keys
from kilonet.graph.tensor import HostArray
from kilonet.images.decoding import ImageSource, open_image
from kilonet.network.network import Network
from kilonet.optim.schedules import ScheduleContext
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
    """Opens a model for prediction, training steps or export.

    `model` is a run directory, a safetensors file or hf:timm/NAME, or else a definition (a model, recipe or cfg) to go
    with `weights`. A definition without weights starts untrained, with `classes` classes: by default a cfg's own
    number, or 1,000. Weights for another number of classes get a new classifier.

    `which` chooses among a run directory's checkpoints: the `latest`, the `best`, or the latest's `ema`. `device` is
    auto, cpu, cuda-emu, cuda for the thread's current GPU, or one such as cuda:1.
    """
    if classes is not None and not (isinstance(classes, Integral) and 2 <= classes <= MAX_CLASSES):
        raise InputError(f"classes: should be a whole number from 2 to {MAX_CLASSES:,}, not {classes!r}")
    if precision is not None and precision not in get_args(Precision):
        raise InputError(f"precision: '{precision}' is not known; {suggestion(str(precision), get_args(Precision))}")
    weights_path = None if weights is None else Path(weights)
    class_count = None if classes is None else int(classes)
    snapshot = open_snapshot(os.fspath(model), weights_path, which=which, may_be_untrained=True, classes=class_count)
    return Model(snapshot, device, precision, [Path(path).absolute() for path in (model, weights) if path])


class Model:
    """A network with its weights, on one device. Get one from `kilonet.load`.

    Threads may share it: a lock lets one of them use the device at a time.
    """

    def __init__(
        self, snapshot: Snapshot, device: str = "auto", precision: Precision | None = None, inputs: Sequence[Path] = ()
    ) -> None:
        gpu = gpu_for(device)
        self._on_device = gpu.as_current if gpu else nullcontext
        with self._on_device():
            precision = precision or inference_precision(device, snapshot.recipe, snapshot.environment)
            backend = open_backend(device, precision)
            self_test.run_once(backend)
            self._replica = Replica(snapshot.network, snapshot.recipe, backend)
            self._replica.load(snapshot.weights, snapshot.state)
        self._loaded, self._inputs = replace(snapshot, weights={}, state={}), inputs
        self._lock, self._is_prepared = threading.Lock(), False
        # Adam's bias correction counts the updates since its state was zero, and an export holds no state.
        self._state_first_step = 0 if snapshot.state else snapshot.step
        self.class_names = list(snapshot.class_names)
        self.display_names = list(snapshot.shown_names)
        self.preprocessing = snapshot.network.preprocessing
        self.device = backend.description
        self.step, self._images_counted = snapshot.step, snapshot.images_counted

    def __repr__(self) -> str:
        source = self._loaded.network.source
        return f"<kilonet.Model {source}, {len(self.class_names)} classes, step {self.step}, on {self.device}>"

    def predict(self, images: Iterable[ImageSource] | ImageSource) -> HostArray:
        """Returns (N, classes) probabilities for files or Pillow images, which are preprocessed as in validation."""
        is_several = isinstance(images, Iterable) and not isinstance(images, str | bytes)
        crop = validation_crop(self.preprocessing)
        sources: Iterable[ImageSource] = images if is_several else [images]  # type: ignore[assignment, list-item]
        pictures = (open_image(source, self.preprocessing.decoding) for source in sources)
        return self._batched_scores(map(crop, pictures), self._replica.evaluate, len(self.class_names))

    def forward(self, x: ArrayLike) -> HostArray:
        """Returns (N, classes) probabilities for preprocessed N,C,H,W images."""
        return self._scores_of(None, x)

    def logits(self, x: ArrayLike) -> HostArray:
        """Returns (N, classes) logits for preprocessed N,C,H,W images: what the softmax takes."""
        return self._scores_of(self._loaded.network.giving_logits, x)

    def features(self, x: ArrayLike) -> HostArray:
        """Returns (N, width) features for preprocessed N,C,H,W images: what the classifier reads.

        The classifier is the last linear layer or convolution. If it reads each pixel, the pixels are averaged.
        """
        return self._scores_of(self._loaded.network.giving_features, x)

    def train_step(self, x: ArrayLike, labels: ArrayLike, *, lr: float | None = None) -> float:
        """Makes one update on preprocessed N,C,H,W images, and returns their mean loss.

        `labels` are class indices, or (N, classes) soft targets. The loss is the recipe's, with any teacher.

        The learning rate is `lr`, or else the schedule's next. The batch is split into the recipe's micro-batches if
        those divide it, and is otherwise taken whole. An interrupted step is applied entirely or not at all, and `step`
        tells which.
        """
        images = self._channels_last(x)
        targets = _checked_labels(labels, len(images), self._loaded.network)
        if lr is not None and not (isinstance(lr, Real) and 0 <= lr <= np.finfo(np.float32).max):
            raise InputError(f"lr: should be a finite number that is not negative, not {lr!r}")
        self._run_locked(self._prepare_for_training)
        # Signals interrupt only the main thread, so a step in another thread can stop between micro-batches.
        interrupted, pending_warnings = threading.Event(), list[str]()
        with ThreadPoolExecutor(1, "kilonet-step") as thread:
            try:
                step = partial(self._step, images, targets, lr, interrupted, pending_warnings)
                totals = thread.submit(self._run_locked, step).result()
            finally:
                interrupted.set()
        assert totals
        for message in pending_warnings:
            warnings.warn(message, stacklevel=2)
        return totals.loss

    def gradients(self, x: ArrayLike, labels: ArrayLike) -> dict[str, HostArray]:
        """The gradient of the loss that `train_step` would take, for each parameter that learns. Nothing changes.

        They have the names and layouts of `weights`, and come before weight decay and clipping.
        """
        images = self._channels_last(x)
        targets = _checked_labels(labels, len(images), self._loaded.network)
        self._run_locked(self._prepare_for_training)
        return self._run_locked(self._gradients, images, targets)

    def weights(self) -> dict[str, HostArray]:
        """Copies of the parameters and running statistics, by name, in PyTorch's layouts."""
        return self._run_locked(self._replica.weights)

    def save(self, path: str | os.PathLike[str], *, outputs: Sequence[str] | None = None, force: bool = False) -> None:
        """Exports the model as .safetensors, .onnx or .weights, by the suffix. A .weights file comes with a .cfg.

        `outputs` chooses what an .onnx file gives, of probabilities (the default), logits and features.
        Without `force` it replaces only an earlier export, and never the file that the model was loaded from.
        """
        files = Outputs(self._inputs, force=force, switch="force=True")
        export(Path(path), self._run_locked(self._snapshot), files, outputs)

    def _run_locked(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Calls `work` with the lock held and the model's GPU current."""
        with self._lock, self._on_device():
            return work(*arguments)

    def _prepare_for_training(self) -> None:
        """Not at loading, as a model that only predicts must not need its teacher, or run the file of its loss."""
        if not self._is_prepared:
            raise_problems(self._loaded.problems, RecipeUse.STEP)
            self._loaded.network.check_trainable()
            self._loaded = with_criterion(self._loaded)
            self._replica.use_criterion(self._loaded.network.criterion)
            self._is_prepared = True

    def _gradients(self, images: HostArray, targets: HostArray) -> dict[str, HostArray]:
        try:
            for part, keys in self._micro_batches(len(images)):
                self._replica.accumulate(images[part], targets[part], keys, len(images))
            if not self._replica.has_finite_gradients():
                raise FloatingPointError("the loss or a gradient was not finite")
            learning = self._loaded.network.trainable
            return {
                name: each.astype(np.float32) for name, each in self._replica.gradients().items() if name in learning
            }
        finally:
            self._replica.zero_gradients()

    def _micro_batches(self, batch: int) -> list[tuple[HostArray, HostArray]]:
        """The indices and the RNG keys of each micro-batch of the next step."""
        recipe = self._loaded.recipe
        # A recipe with a batch of one is set up for inference, so its micro-batch says nothing about training.
        is_split = batch % recipe.micro_batch == 0 and recipe.batch > 1
        epoch, step_in_epoch = divmod(self.step, self._loaded.steps_per_epoch or 1)
        keys = sample_keys(recipe.seed, epoch, step_in_epoch * batch + np.arange(batch), Purpose.DROPOUT)
        parts = np.split(np.arange(batch), batch // recipe.micro_batch if is_split else 1)
        return [(part, keys[part]) for part in parts]

    def _snapshot(self) -> Snapshot:
        score = self._loaded.score if self.step == self._loaded.step else None
        return replace(
            self._loaded,
            weights=self._replica.weights(),
            step=self.step,
            images_counted=self._images_counted,
            score=score,
        )

    def _step(
        self,
        images: HostArray,
        targets: HostArray,
        lr: float | None,
        interrupted: threading.Event,
        pending_warnings: list[str],
    ) -> Totals | None:
        """Accumulates the gradients and updates the weights. Returns None if it was interrupted before the update."""
        batch = len(images)
        micro_batches = self._micro_batches(batch)
        if lr is None:
            lr = self._scheduled_lr(pending_warnings)
        for part, keys in micro_batches:
            self._replica.accumulate(images[part], targets[part], keys, batch)
            if interrupted.is_set():
                self._replica.zero_gradients()
                return None
        self._replica.update(lr, len(micro_batches), self.step + 1 - self._state_first_step)
        self.step += 1
        if self._images_counted is not None:
            self._images_counted += batch
        totals = self._replica.totals()
        if totals.updates_since_divergence:
            self._replica.forget_divergence()
            pending_warnings.append("the loss or a gradient was not finite, so the weights were left as they were")
        return totals

    def _scheduled_lr(self, pending_warnings: list[str]) -> float:
        """The learning rate of the next update. Without a data set, a schedule in epochs gives its peak."""
        recipe, steps_per_epoch, step = self._loaded.recipe, self._loaded.steps_per_epoch, self.step + 1
        total = recipe.total_steps(steps_per_epoch) if steps_per_epoch else recipe.max_batches or math.inf
        if recipe.schedule.restarts_when_finished and self._loaded.step >= total:
            step -= self._loaded.step
            if step == 1:
                pending_warnings.append("the weights have finished their schedule, so it starts again")
        elif not recipe.schedule.counts_in_updates and not steps_per_epoch:
            return recipe.peak_lr
        lr = recipe.schedule.lr(ScheduleContext(recipe.peak_lr, steps_per_epoch or 0, total, recipe.seed), step)
        if step > total and not lr:
            raise InputError(
                "lr: the schedule has ended at a learning rate of 0, so nothing would be learned; give lr="
            )
        if step == total + 1:
            pending_warnings.append(
                f"the schedule has ended, so the learning rate stays at {lr:.3g}; pass lr= for another"
            )
        return lr

    def _scores_of(self, part: Network | None, x: ArrayLike) -> HostArray:
        width = (part or self._loaded.network).classes
        return self._batched_scores(iter(self._channels_last(x)), partial(self._replica.infer, part=part), width)

    def _batched_scores(
        self, images: Iterator[HostArray], score: Callable[[HostArray, HostArray], Predictions], width: int
    ) -> HostArray:
        """Runs `score` on the images in batches of one size, the last of which is padded."""
        scores = [np.empty((0, width), np.float32)]
        size = DEFAULT_MICRO_BATCH
        while chunk := list(islice(images, size)):
            if len(scores) == 1:
                # Each batch size needs a program of its own, so sizes are kept to powers of two.
                size = 1 << (len(chunk) - 1).bit_length()
            padded = np.stack(chunk + chunk[-1:] * (size - len(chunk)))
            scores.append(self._run_locked(score, padded, np.zeros(size, np.int32)).scores[: len(chunk)])
        return np.concatenate(scores)

    def _channels_last(self, x: ArrayLike) -> HostArray:
        images, channels = _as_array(x, "x"), self.preprocessing.channels
        if images.ndim != 4 or images.shape[1] != channels or 0 in images.shape[2:] or images.dtype.kind != "f":
            raise InputError(
                f"x: should be floats of shape (N, {channels}, H, W), not {images.dtype} of shape {images.shape}"
            )
        return images.transpose(0, 2, 3, 1)


def _checked_labels(labels: ArrayLike, batch: int, network: Network) -> HostArray:
    targets, classes = _as_array(labels, "labels"), network.classes
    if batch and targets.shape == (batch, classes) and targets.dtype.kind in "biuf":
        if not ((targets >= 0) & (targets <= 1)).all():
            raise InputError("labels: soft targets should be probabilities, from 0 to 1")
        if not network.is_multi_label and not np.allclose(targets.sum(axis=1, dtype=np.float64), 1, atol=0.01):
            raise InputError("labels: an image's soft targets should add up to 1, unless the recipe has multi_label")
        return targets
    if batch == 0 or targets.shape != (batch,) or targets.dtype.kind not in "iu":
        raise InputError(
            f"labels: should be {batch} class indices, one for each image, or soft targets of shape "
            f"({batch}, {classes}), and there must be some"
        )
    if targets.min() < 0 or targets.max() >= classes:
        raise InputError(f"labels: should lie between 0 and {classes - 1}")
    return targets


def _as_array(values: ArrayLike, name: str) -> HostArray:
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name}: cannot be read as one array: {error}") from None
