"""The Python API, for notebooks and debuggers."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from kilonet import self_test
from kilonet.backends.selection import gpu_for, open_backend
from kilonet.config.recipe import DEFAULT_MICRO_BATCH, Precision
from kilonet.draws import Purpose, sample_keys
from kilonet.errors import InputError
from kilonet.formats.exporting import export
from kilonet.formats.opening import open_snapshot
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import HostArray
from kilonet.images.decoding import ImageSource, Picture, open_image
from kilonet.images.transforms import validation_crop
from kilonet.models.blueprint import BATCH_OF_ONE
from kilonet.optim.policies import darknet_rate
from kilonet.optim.schedule import learning_rate
from kilonet.replica import Predictions, Replica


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

    Those last start untrained without weights, with `classes` classes: by default a cfg's own, or 1,000. Of a run
    directory's checkpoints, `which` takes the `latest`, the `best`, or the latest's `ema`.
    `device` is auto, cpu, cuda-emu, cuda for the thread's current GPU, or one such as cuda:1.
    """
    given = None if weights is None else Path(weights)
    snapshot = open_snapshot(os.fspath(model), given, which=which, may_be_untrained=True, classes=classes)
    return Model(snapshot, device, precision)


class Model:
    """A network with its weights, on one device. Get one from `kilonet.load`."""

    def __init__(self, snapshot: Snapshot, device: str = "auto", precision: Precision | None = None) -> None:
        gpu = gpu_for(device)
        self._on_device = gpu.as_current if gpu else nullcontext
        with self._on_device():
            backend = open_backend(device, precision or snapshot.recipe.inference_precision)
            self_test.pass_once(backend)
            self._replica = Replica(snapshot.network, snapshot.recipe, backend)
            self._replica.load(snapshot.weights, snapshot.state)
        self._origin = replace(snapshot, weights={}, state={})
        # Adam corrects by the age of its state, and an export has none.
        self._state_began = 0 if snapshot.state else snapshot.step
        self.class_names = list(snapshot.class_names)
        self.display_names = list(snapshot.shown_names)
        self.preprocessing = snapshot.network.preprocessing
        self.device = backend.description
        self.step, self._seen = snapshot.step, snapshot.seen

    def __repr__(self) -> str:
        source = self._origin.network.source
        return f"<kilonet.Model {source}, {len(self.class_names)} classes, step {self.step}, on {self.device}>"

    def predict(self, images: Iterable[ImageSource] | ImageSource) -> HostArray:
        """(N, classes) probabilities for files or Pillow images, prepared as in validation."""
        sources = [images] if isinstance(images, str | Path | Picture) else images
        crop = validation_crop(self.preprocessing)
        return self._scores((crop(open_image(source)) for source in sources), self._replica.judge)

    def forward(self, x: ArrayLike) -> HostArray:
        """(N, classes) probabilities for preprocessed N,C,H,W images."""
        return self._scores(iter(self._channels_last(x)), self._replica.infer)

    def train_step(self, x: ArrayLike, labels: ArrayLike, *, lr: float | None = None) -> float:
        """One update on preprocessed N,C,H,W images, at the schedule's next rate or at `lr`. Returns the mean loss.

        The batch is cut into the recipe's micro-batches if those divide it, and is otherwise taken whole.
        """
        images, targets, recipe = self._channels_last(x), np.asarray(labels), self._origin.recipe
        batch, classes = len(images), len(self.class_names)
        if batch == 0 or targets.shape != (batch,) or targets.dtype.kind not in "iu":
            raise InputError(f"labels: should be {batch} class indices, one for each image, and there must be some")
        if targets.min() < 0 or targets.max() >= classes:
            raise InputError(f"labels: should lie between 0 and {classes - 1}")
        self._origin.network.check_trainable()
        if recipe.batch == 1 < batch and recipe.schedule.name == "darknet" and self.step == self._origin.step:
            warnings.warn(f"{self._origin.network.source}: {BATCH_OF_ONE}", stacklevel=2)
        micro_batches = batch // recipe.micro_batch if batch % recipe.micro_batch == 0 else 1
        epoch, step_in_epoch = divmod(self.step, self._origin.steps_per_epoch or 1)
        keys = sample_keys(recipe.seed, epoch, step_in_epoch * batch + np.arange(batch), Purpose.DROPOUT)
        rate = self._next_rate() if lr is None else lr
        with self._on_device():
            for part in np.split(np.arange(batch), micro_batches):
                self._replica.accumulate(images[part], targets[part], keys[part], batch)
            self._replica.update(rate, micro_batches, self.step + 1 - self._state_began)
            self.step, self._seen = self.step + 1, None if self._seen is None else self._seen + batch
            totals = self._replica.totals()
            if totals.updates_since_divergence:
                self._replica.forget_divergence()
        if totals.updates_since_divergence:
            warnings.warn("the loss or a gradient was not finite, so the weights were left as they were", stacklevel=2)
        return totals.loss

    def weights(self) -> dict[str, HostArray]:
        """Copies of the parameters and running statistics, by name, in PyTorch's layouts."""
        with self._on_device():
            return self._replica.weights()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Exports it as .safetensors, .onnx or .weights, by the suffix. The last comes with a .cfg."""
        export(Path(path), replace(self._origin, weights=self.weights(), step=self.step, seen=self._seen))

    def _next_rate(self) -> float:
        recipe, steps_per_epoch, step = self._origin.recipe, self._origin.steps_per_epoch, self.step + 1
        total = recipe.total_steps(steps_per_epoch) if steps_per_epoch else recipe.max_batches or math.inf
        if recipe.schedule.name == "darknet":
            if self._origin.step >= total:
                # Most of these schedules end at a rate of zero.
                step -= self._origin.step
                if step == 1:
                    warnings.warn("the weights have finished their schedule, so it starts again", stacklevel=3)
            rate = darknet_rate(recipe, int(min(step, total)), total)
        elif steps_per_epoch:
            rate = learning_rate(recipe, steps_per_epoch, step)
        else:
            return recipe.peak_lr
        if step == total + 1:
            warnings.warn(
                f"the schedule has ended, so the rate stays at {rate:.3g}; pass lr= for another", stacklevel=3
            )
        return rate

    def _scores(self, images: Iterator[HostArray], score: Callable[[HostArray, HostArray], Predictions]) -> HostArray:
        scores = [np.empty((0, len(self.class_names)), np.float32)]
        size = DEFAULT_MICRO_BATCH
        while chunk := list(islice(images, size)):
            if len(scores) == 1:
                # Each batch size needs a program of its own, so sizes are kept to powers of two.
                size = 1 << (len(chunk) - 1).bit_length()
            padded = np.stack(chunk + chunk[-1:] * (size - len(chunk)))
            with self._on_device():
                scores.append(score(padded, np.zeros(size, np.int32)).scores[: len(chunk)])
        return np.concatenate(scores)

    def _channels_last(self, x: ArrayLike) -> HostArray:
        images, channels = np.asarray(x), self.preprocessing.channels
        if images.ndim != 4 or images.shape[1] != channels or 0 in images.shape[2:] or images.dtype.kind != "f":
            raise InputError(
                f"x: should be floats of shape (N, {channels}, H, W), not {images.dtype} of shape {images.shape}"
            )
        return images.transpose(0, 2, 3, 1)
