"""Where a run directory keeps its checkpoints."""

import re
from pathlib import Path

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.safetensors")


def checkpoint_folder(run: Path) -> Path:
    return run / "checkpoints"


def checkpoint_path(run: Path, step: int) -> Path:
    return checkpoint_folder(run) / f"step-{step:08d}.safetensors"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = (_CHECKPOINT_NAME.fullmatch(path.name) for path in checkpoint_folder(run).glob("*"))
    return [checkpoint_folder(run) / name for _, name in sorted((int(match[1]), match[0]) for match in found if match)]
