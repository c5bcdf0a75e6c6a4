"""A run as Python sees it: what `kilonet.train` returns, and what a callback has as `self.run`."""

import os
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.records import Record, latest_record, read_records
from kilonet.model import Model, load
from kilonet_workers.run.directory import RunDirectory


class Run(os.PathLike[str]):
    """Reads the run directory whenever it is asked. It can stand for its path, as in `init=run`."""

    def __init__(self, path: str | os.PathLike[str], device: str = "auto", rank: int = 0) -> None:
        self.path = Path(path).absolute()
        self.rank = rank  # of this process, so that a script under mpirun can print once
        self._device, self._directory = device, RunDirectory(self.path)
        self._loaded: tuple[Path, Model] | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<kilonet.Run {self.path}, {self.state}, step {self.step}>"

    @property
    def state(self) -> str | None:
        """One of finished, ended early, stopped, interrupted, diverged and running."""
        return self._directory.state()

    @property
    def step(self) -> int:
        """The step of the newest checkpoint."""
        return max(self._directory.checkpoints(), default=0)

    @property
    def metrics(self) -> Record:
        """The latest validation's record, with keys such as `top1` and `loss`. Empty before the first."""
        return latest_record(self.path, "val") or {}

    def history(self, kind: str = "val") -> list[Record]:
        """Every record of validation, or with "train" of the logged steps, including those of earlier jobs."""
        if kind not in ("val", "train"):
            raise InputError(f"history: takes 'val' or 'train', not {kind!r}")
        return [record for _, record in read_records(self.path) if record.get("kind") == kind]

    @property
    def model(self) -> Model:
        """The newest checkpoint, on the device that trained it."""
        newest = self._directory.checkpoints().get(self.step, self.path)
        if not self._loaded or self._loaded[0] != newest:
            self._loaded = newest, load(self.path, device=self._device)
        return self._loaded[1]
