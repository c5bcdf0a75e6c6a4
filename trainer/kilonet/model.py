"""The Python API, for notebooks and debuggers."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from kilonet.backends.selection import open_backend
from kilonet.config.recipe import DEFAULT_MICRO_BATCH, Precision
from kilonet.draws import Purpose, sample_keys
from kilonet.errors import InputError
from kilonet.formats.opening import IMAGENET_CLASSES, open_snapshot
from kilonet.formats.snapshot import Snapshot, export
from kilonet.graph.tensor import HostArray
from kilonet.images.decoding import ImageSource, Picture, open_image
from kilonet.images.transforms import CentreCrop
from kilonet.optim.schedule import learning_rate
from kilonet.replica import Replica


def load(
    model: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    device: str = "auto",
    *,
    precision: Precision | None = None,
    classes: int = IMAGENET_CLASSES,
    which: str = "latest",
) -> "Model":
    """Opens a run directory, a checkpoint, an export, or a model or recipe with its `weights`.

    A model or recipe without weights starts untrained, with `classes` classes. Of a run directory's
    checkpoints, `which` takes the `latest` or the `best`.
    """
    snapshot = open_snapshot(os.fspath(model), None if weights is None else Path(weights), classes, which)
    return Model(snapshot, device, precision)


class Model:
    """A network with its weights, on one device. Get one from `kilonet.load`."""

    def __init__(self, snapshot: Snapshot, device: str = "auto", precision: Precision | None = None) -> None:
        backend = open_backend(device, precision or snapshot.recipe.inference_precision)
        self._replica = Replica(snapshot.network, snapshot.recipe, backend)
        self._replica.load(snapshot.weights, snapshot.velocity)
        self._origin = replace(snapshot, weights={}, velocity={})
        self.class_names = list(snapshot.class_names)
        self.preprocessing = snapshot.network.preprocessing
        self.device = backend.description
        self.step = snapshot.step

    def __repr__(self) -> str:
        source = self._origin.network.source
        return f"<kilonet.Model {source}, {len(self.class_names)} classes, step {self.step}, on {self.device}>"

    def predict(self, images: Iterable[ImageSource] | ImageSource) -> HostArray:
        """(N, classes) probabilities for files or Pillow images, prepared as in validation."""
        sources = [images] if isinstance(images, str | Path | Picture) else images
        crop = CentreCrop(self.preprocessing.image_size, self.preprocessing.resize)
        return self._scores(crop(open_image(source)) for source in sources)

    def forward(self, x: ArrayLike) -> HostArray:
        """(N, classes) probabilities for preprocessed N,C,H,W images."""
        return self._scores(iter(_channels_last(x)))

    def train_step(self, x: ArrayLike, labels: ArrayLike, *, lr: float | None = None) -> float:
        """One update on preprocessed N,C,H,W images, at the schedule's next rate or at `lr`. Returns the mean loss.

        The batch is cut into the recipe's micro-batches if those divide it, and is otherwise taken whole.
        """
        images, targets, recipe = _channels_last(x), np.asarray(labels), self._origin.recipe
        batch, classes = len(images), len(self.class_names)
        if batch == 0 or targets.shape != (batch,) or targets.dtype.kind not in "iu":
            raise InputError(f"labels: should be {batch} class indices, one for each image, and there must be some")
        if targets.min() < 0 or targets.max() >= classes:
            raise InputError(f"labels: should lie between 0 and {classes - 1}")
        micro_batches = batch // recipe.micro_batch if batch % recipe.micro_batch == 0 else 1
        epoch, step_in_epoch = divmod(self.step, self._origin.steps_per_epoch or 1)
        keys = sample_keys(recipe.seed, epoch, step_in_epoch * batch + np.arange(batch), Purpose.DROPOUT)
        rate = self._next_rate() if lr is None else lr
        for part in np.split(np.arange(batch), micro_batches):
            self._replica.accumulate(images[part], targets[part], keys[part], batch)
        self._replica.update(rate, micro_batches)
        self.step += 1
        totals = self._replica.totals()
        if totals.updates_since_divergence:
            warnings.warn("the loss or a gradient was not finite, so the weights were left as they were", stacklevel=2)
            self._replica.forget_divergence()
        return totals.loss

    def weights(self) -> dict[str, HostArray]:
        """Copies of the parameters and running statistics, by name, in PyTorch's layouts."""
        return self._replica.weights()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Exports the weights, in the format that the suffix names."""
        export(Path(path), replace(self._origin, weights=self.weights(), step=self.step))

    def _next_rate(self) -> float:
        recipe, steps_per_epoch = self._origin.recipe, self._origin.steps_per_epoch
        if steps_per_epoch is None:
            return recipe.optimizer.lr
        rate = learning_rate(recipe, steps_per_epoch, self.step + 1)
        if self.step == recipe.epochs * steps_per_epoch:
            warnings.warn(
                f"the schedule has ended, so the rate stays at {rate:.3g}; pass lr= for another", stacklevel=3
            )
        return rate

    def _scores(self, images: Iterator[HostArray]) -> HostArray:
        scores = [np.empty((0, len(self.class_names)), np.float32)]
        size = DEFAULT_MICRO_BATCH
        while chunk := list(islice(images, size)):
            if len(scores) == 1:
                # Each batch size needs a program of its own, so sizes are kept to powers of two.
                size = 1 << (len(chunk) - 1).bit_length()
            padded = np.stack(chunk + chunk[-1:] * (size - len(chunk)))
            scores.append(self._replica.infer(padded, np.zeros(size, np.int32)).scores[: len(chunk)])
        return np.concatenate(scores)


def _channels_last(x: ArrayLike) -> HostArray:
    images = np.asarray(x)
    if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:] or images.dtype.kind != "f":
        raise InputError(f"x: should be floats of shape (N, 3, H, W), not {images.dtype} of shape {images.shape}")
    return images.transpose(0, 2, 3, 1)
