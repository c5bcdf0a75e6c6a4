"""The state that a job starts from, and the preparation of the run directory for it."""

from dataclasses import dataclass
from pathlib import Path

from kilonet.formats.runs import checkpoints_in
from kilonet.formats.snapshot import Snapshot, read_checkpoint
from kilonet.host.storage_faults import StorageError
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import RunInfo
from kilonet_workers.run.own_code import write_copies


@dataclass(frozen=True)
class Start:
    """What a job starts from, as `StartingPoint` chose it, with the notes and warnings to log about that choice."""

    snapshot: Snapshot
    info: RunInfo  # for run.json
    found: tuple[Path, ...] = ()  # the checkpoints that the run had when this was chosen; empty for a new run
    damaged: tuple[Path, ...] = ()  # those of them that were skipped
    needs_fitting: bool = False  # `fit_classifier` must fit the classifier before the first update
    needs_validation: bool = False  # the checkpoint was due a validation, and has none on the current images
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def validation_set(self) -> str | None:
        """The digest to put in this job's validation records; None if its images are those that run.json names."""
        digest = self.snapshot.data.validation_digest
        return None if digest == self.info.validation_set else digest


def prepare_run_directory(run: ClaimedRun, start: Start) -> None:
    """Makes the run's files match the start: drops what is newer, and stores a new run's initial state."""
    snapshot = start.snapshot
    if [path.name for path in run.checkpoints().values()] != [path.name for path in start.found]:
        raise StorageError(f"{run.path}: another job wrote to it while this one was starting; run the command again")
    run.begin(snapshot.recipe, snapshot.step if start.found else 0, start.info)
    write_copies(run, snapshot)
    with run.writing(run.checkpoint_folder):
        for damaged in start.damaged:
            path = run.checkpoint_folder / damaged.name
            path.replace(f"{path}.damaged")
        for step, path in checkpoints_in(run.replay_folder).items():
            if step > snapshot.step or not start.found:
                path.unlink()
    if not start.found:
        # Reading it back finds a disk that corrupts files now, and not at the first resume.
        read_checkpoint(run.save(snapshot, run.replay_folder))
        if snapshot.step:  # a branch; its parent may delete that checkpoint before the branch has saved one
            run.save(snapshot, run.checkpoint_folder)
