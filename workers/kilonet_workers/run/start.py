"""The state that a job starts from, and making a run's files agree with it."""

from dataclasses import dataclass
from pathlib import Path

from kilonet.formats.runs import checkpoints_in
from kilonet.formats.snapshot import Snapshot, read_checkpoint
from kilonet.host.storage_faults import StorageError
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import Marker


@dataclass(frozen=True)
class Start:
    snapshot: Snapshot
    marker: Marker
    found: tuple[Path, ...] = ()  # the run's checkpoints when this was chosen; none for a new run
    damaged: tuple[Path, ...] = ()
    needs_fitting: bool = False  # of its classifier
    needs_validation: bool = False  # the checkpoint ends an epoch, and has no score on these images
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def validation_set(self) -> str | None:
        """What sets this job's scores apart, if its validation images are not those that the run began with."""
        digest = self.snapshot.data.validation_digest
        return None if digest == self.marker.validation_set else digest


def take_over(run: ClaimedRun, start: Start) -> None:
    """Makes the run's files agree with the start."""
    snapshot = start.snapshot
    if [path.name for path in run.checkpoints().values()] != [path.name for path in start.found]:
        raise StorageError(f"{run.path}: another job wrote to it while this one was starting; run the command again")
    run.begin(snapshot.recipe, snapshot.step if start.found else 0, start.marker)
    with run.writing(run.checkpoint_folder):
        for path in (run.checkpoint_folder / path.name for path in start.damaged):
            path.replace(f"{path}.damaged")
        for step, path in checkpoints_in(run.replay_folder).items():
            if step > snapshot.step or not start.found:
                path.unlink()
    if not start.found:
        # Reading it back shows now, and not at the first resume, that this disk gives what it was given.
        read_checkpoint(run.save(snapshot, run.replay_folder))
        if snapshot.step:  # the parent may drop its checkpoint before the branch has saved one
            run.save(snapshot, run.checkpoint_folder)
