"""A run's files. Only rank 0 writes them; docs/formats.md describes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats.files import publish
from kilonet.formats.runs import checkpoint_folder, checkpoint_path, list_checkpoints
from kilonet.formats.snapshot import Snapshot, write_checkpoint

FORMAT_VERSION = 1
KEPT_CHECKPOINTS = 3


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._marker = path / "run.json"
        self._config = path / "config.yaml"
        self._metrics = path / "metrics.jsonl"
        self._log = path / "train.log"

    def latest_checkpoint(self) -> Path | None:
        """Also refuses a folder that cannot be used as a run. Writes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: is a file, and --out takes a folder")
        checkpoints = list_checkpoints(self.path)
        if self._marker.exists():
            self._check_version()
        elif not checkpoints:
            for foreign in filter(Path.exists, (self._config, self._metrics)):
                raise InputError(
                    f"{foreign}: is not part of a kilonet run, and would be overwritten; choose another --out"
                )
        return checkpoints[-1] if checkpoints else None

    def begin(self, recipe: Recipe, step: int) -> None:
        """Makes ready to go on after update `step`. Later records go, as those updates will be made again."""
        with self._writing():
            checkpoint_folder(self.path).mkdir(parents=True, exist_ok=True)
        publish(self._marker, json.dumps({"format_version": FORMAT_VERSION}).encode() + b"\n")
        publish(self._config, yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False).encode())
        publish(self._metrics, b"".join(line for line, record in self._records() if record["step"] <= step))

    def record(self, **fields: object) -> None:
        self._append(self._metrics, json.dumps(fields))

    def log(self, line: str) -> None:
        self._append(self._log, line)

    def last_validation(self) -> dict[str, Any] | None:
        return next((record for _, record in reversed(list(self._records())) if record.get("kind") == "val"), None)

    def save(self, snapshot: Snapshot) -> None:
        write_checkpoint(checkpoint_path(self.path, snapshot.step), snapshot)
        with self._writing():
            for old in list_checkpoints(self.path)[:-KEPT_CHECKPOINTS]:
                old.unlink()

    def _check_version(self) -> None:
        try:
            version = json.loads(self._marker.read_bytes())["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self._marker}: is not a kilonet run's; choose another --out") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{self._marker}: has format version {version}, so it needs a newer kilonet")

    def _records(self) -> Iterator[tuple[bytes, dict[str, Any]]]:
        lines = self._metrics.read_bytes().splitlines(keepends=True) if self._metrics.exists() else []
        for number, line in enumerate(lines, start=1):
            try:
                record = json.loads(line)
                record["step"] = int(record["step"])
            except (ValueError, KeyError, TypeError):
                # A job that is killed can leave half of its last line.
                if line.strip() and number < len(lines):
                    raise InputError(
                        f"{self._metrics}, line {number}: is not a record; mend or remove the line"
                    ) from None
                continue
            yield line if line.endswith(b"\n") else line + b"\n", record

    def _append(self, path: Path, line: str) -> None:
        with self._writing(), path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{error.filename or self.path}: cannot be written: {error.strerror}") from None
