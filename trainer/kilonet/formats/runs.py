"""Finds and reads what a run directory holds: its checkpoints, and which of them is the best."""

import re
from collections.abc import Callable, Container, Iterable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.records import Record
from kilonet.formats.snapshot import DamagedFileError, Score, Snapshot, read_checkpoint
from kilonet.host.storage_faults import names_in

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.safetensors")
_FILES_OF_A_RUN = (
    *("config.yaml", "metrics.jsonl", "failures.jsonl", "jobs.jsonl", "tracking.json", "train.log"),
    *("run.json", "run.state", "run.step", "run.lock", "run.stop"),
)
_FOLDERS_OF_A_RUN = ("checkpoints", "replay", "code", "insights", "tensorboard")


class Which(StrEnum):
    """The weights of a run to open: its latest checkpoint, its best, or the latest's EMA."""

    LATEST = "latest"
    BEST = "best"
    EMA = "ema"


class Best(NamedTuple):
    step: int
    score: Score


def marker_path(run: Path) -> Path:
    """The file that marks a folder as a run directory, and describes the run."""
    return run / "run.json"


def is_file_of_run(path: Path) -> bool:
    """Whether a run keeps a file at that path, or may write one there later."""
    if path.parent.name in _FOLDERS_OF_A_RUN:
        return marker_path(path.parent.parent).exists()
    return path.name in _FILES_OF_A_RUN and marker_path(path.parent).exists()


def checkpoint_folder(run: Path) -> Path:
    return run / "checkpoints"


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}.safetensors"


def checkpoint_path(run: Path, step: int) -> Path:
    return checkpoint_folder(run) / checkpoint_name(step)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The checkpoints in a folder by their steps, oldest first."""
    found = map(_CHECKPOINT_NAME.fullmatch, names_in(folder))
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def list_checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return list(checkpoints_in(checkpoint_folder(run)).values())


def first_intact(paths: Iterable[Path], report: Callable[[DamagedFileError], None]) -> tuple[Path, Snapshot]:
    """Reads the first checkpoint that is not damaged, of one or more.

    The damaged ones before it go to `report`. If all are damaged, it reports none and raises InputError.
    """
    damage = []
    for path in paths:
        try:
            snapshot = read_checkpoint(path)
        except DamagedFileError as error:
            damage.append(error)
            continue
        for skipped in damage:
            report(skipped)
        return path, snapshot
    raise InputError(f"{damage[0]}, and no other checkpoint is whole. Restore one, or start again in another folder")


def score_in(record: Record, of_ema: bool) -> Score | None:
    """The score of the weights or of their EMA in a validation record, if it has one."""
    loss, top1, top5, mean_ap = (f"ema_{key}" if of_ema else key for key in ("loss", "top1", "top5", "map"))
    if loss not in record:
        return None
    return Score(record["images"], record[loss], record[top1], record[top5], of_ema, record.get(mean_ap))


def best_of(steps: Container[int], validations: dict[int, Record]) -> Best | None:
    """The best of those steps' weights and EMAs, by top-1, or mAP for a multi-label model, and then by loss.

    Only scores on the same images as the latest validation count, as others cannot be compared with them.
    """

    def images_of(record: Record) -> tuple[object, object]:
        return record.get("validation_set"), record["images"]

    latest = images_of(validations[max(validations)]) if validations else None
    found = [
        Best(step, score)
        for step, record in validations.items()
        if step in steps and images_of(record) == latest
        for of_ema in (False, True)
        if (score := score_in(record, of_ema))
    ]
    return min(found, key=lambda best: (-_merit(best.score), best.score.loss), default=None)


def _merit(score: Score) -> float:
    return score.top1 if score.map is None else score.map
