"""Finds and reads what a run directory holds: its checkpoints and its records."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

from kilonet.errors import InputError, suggestion
from kilonet.formats.snapshot import DamagedFileError, TensorFile, read_checkpoint

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.safetensors")

Record = dict[str, Any]


class Which(StrEnum):
    LATEST = "latest"
    BEST = "best"
    EMA = "ema"


def checkpoint_folder(run: Path) -> Path:
    return run / "checkpoints"


def metrics_path(run: Path) -> Path:
    return run / "metrics.jsonl"


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}.safetensors"


def checkpoint_path(run: Path, step: int) -> Path:
    return checkpoint_folder(run) / checkpoint_name(step)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = (_CHECKPOINT_NAME.fullmatch(path.name) for path in folder.glob("*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return list(checkpoints_in(checkpoint_folder(run)).values())


def first_intact(paths: Iterable[Path], report: Callable[[DamagedFileError], None]) -> TensorFile:
    """Of one or more checkpoints. Those passed over are reported only if there is one to use."""
    damage = []
    for path in paths:
        try:
            file = read_checkpoint(path)
        except DamagedFileError as error:
            damage.append(error)
            continue
        for passed_over in damage:
            report(passed_over)
        return file
    raise InputError(f"{damage[0]}, and no other checkpoint is whole. Restore one, or move them away to start again")


def by_preference(run: Path, which: str) -> list[Path]:
    """One or more of a run's checkpoints, the wanted one first."""
    if which not in list(Which):
        raise InputError(f"which: '{which}' is not known; {suggestion(which, Which)}")
    checkpoints = checkpoints_in(checkpoint_folder(run))
    if not checkpoints:
        raise InputError(f"{run}: not a run directory with a checkpoint in checkpoints/")
    if which != Which.BEST:
        return list(checkpoints.values())[::-1]
    if not (ranked := best_first(checkpoints, (record for _, record in read_records(run)))):
        raise InputError(f"{run}: none of its checkpoints has been validated yet, so none is the best")
    return ranked


def best_first(checkpoints: Mapping[int, Path], records: Iterable[Record]) -> list[Path]:
    """The validated ones, by top-1 and then by loss."""
    validated = (record for record in records if record.get("kind") == "val" and record["step"] in checkpoints)
    return [checkpoints[record["step"]] for record in sorted(validated, key=lambda r: (-r["top1"], r["loss"]))]


def read_records(run: Path, last_step: float = math.inf) -> Iterator[tuple[bytes, Record]]:
    """Each whole line of metrics.jsonl up to that step, with its record."""
    path, reached = metrics_path(run), 0
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
            reached = record["step"] = int(record["step"])
        except (ValueError, KeyError, TypeError):
            # A killed job can leave half of its last line, and a power cut anything after its last checkpoint.
            if line.strip() and number < len(lines) and reached < last_step:
                raise InputError(f"{path}, line {number}: is not a record; mend or remove the line") from None
            continue
        if reached <= last_step:
            yield line if line.endswith(b"\n") else line + b"\n", record
