"""The interface through which the training loop is observed, and the events that it passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats.records import Record
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.loading.loader import Batch
from kilonet_workers.evaluation.validation import Validation as Validation
from kilonet_workers.monitoring.timing import RankTimes, Speed, mean_split
from kilonet_workers.run.result import Run


@dataclass(frozen=True)
class TrainingPlan:
    """What is known of a run when a job starts on it. Steps and epochs count from 1."""

    path: Path
    recipe: Recipe
    class_names: Sequence[str]  # as they are shown to people
    steps: range  # those that this job is to make
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        return self.recipe.total_steps(self.steps_per_epoch)

    @property
    def epochs(self) -> int:
        return self.epoch_of(self.total_steps)

    def epoch_of(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch + 1


@dataclass(frozen=True)
class LoggedStep:
    """The training metrics of one step, over the whole batch. `top1` and `top5` are in percent."""

    step: int
    epoch: int
    loss: float
    top1: float | None  # None with several labels
    top5: float | None
    lr: float
    speed: Speed
    rank_times: Sequence[RankTimes]

    @property
    def record(self) -> Record:
        """Its line of metrics.jsonl."""
        return {
            "kind": "train",
            "step": self.step,
            "epoch": self.epoch,
            "loss": self.loss,
            "lr": self.lr,
            "images_per_s": self.speed.images_per_s,
            "data_wait": round(self.speed.data_wait, 4),
            "ranks": len(self.rank_times),
            **{part: round(ms, 2) for part, ms in mean_split(self.rank_times)._asdict().items()},
            "seconds_left": round(self.speed.seconds_left),
            **{key: round(hits, 3) for key, hits in (("top1", self.top1), ("top5", self.top5)) if hits is not None},
        }


class StopTraining(Exception):
    """Raise it in a callback, with the reason, to end the run after this step. The run is then saved and validated."""


class Callback:
    """Observes the training loop on rank 0. Override the methods that you need; they are called in this order.

    A callback must not run a collective, and cannot change the weights.
    """

    run: Run  # set on a user's callback before `on_start`
    _read_weights: Callable[[], dict[str, HostArray]] | None = None

    def weights(self) -> dict[str, HostArray]:
        """Copies of the weights as they are now, by name. This waits for the device."""
        if self._read_weights is None:
            raise InputError("a callback has weights only while its run is training")
        return self._read_weights()

    @property
    def output(self) -> str:
        """What a built-in callback writes, for the warning if it fails."""
        return f"the output of {type(self).__name__}"

    def on_start(self, plan: TrainingPlan) -> None:
        """Called once, before the first step."""

    def on_step_start(self, step: int) -> None:
        """Called before a step's first micro-batch."""

    def on_batch(self, step: int, batch: Batch) -> None:
        """Called for each of rank 0's micro-batches. The images are valid only during the call."""

    def on_step_end(self, step: int) -> None:
        """Called once the optimiser's update is queued. A GPU may still be working on it."""

    def on_device_idle(self) -> None:
        """Called when the loop has just waited for the device, to log or save, so that earlier copies have arrived."""

    def on_log(self, logged: LoggedStep) -> None:
        """Called every `log_every` steps, and after the run's last."""

    def on_save(self, step: int, path: Path) -> None:
        """Called once a checkpoint is on the disk. If a user's callback overrides it, training waits for each write."""

    def on_validation(self, validation: Validation) -> None:
        """Called after each validation."""

    def on_end(self) -> None:
        """Called when the job has made its last step or has been asked to stop, but not after an error."""

    def close(self) -> None:
        """Called last, however the job ends. It must not wait for the device, which may be stuck."""


Hook = Literal[
    "on_start",
    "on_step_start",
    "on_batch",
    "on_step_end",
    "on_device_idle",
    "on_log",
    "on_save",
    "on_validation",
    "on_end",
    "close",
]
