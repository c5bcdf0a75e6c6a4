"""The state that a job starts from: its run's checkpoint, another run's, another model's weights, or new ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.fine_tuning import IMAGE_KEYS, transfer, with_keys
from kilonet.formats.pretrained import Pretrained, read_pretrained
from kilonet.formats.runs import checkpoint_name, checkpoints_in, first_intact
from kilonet.formats.snapshot import DamagedFileError, Snapshot, write_checkpoint
from kilonet.models.blueprint import Blueprint
from kilonet.optim.optimizers import SQUARES, state_kinds
from kilonet_workers.run import differences
from kilonet_workers.run.differences import Difference, LabelledData
from kilonet_workers.run.directory import Marker, RunDirectory


@dataclass(frozen=True)
class Start:
    snapshot: Snapshot
    found: tuple[Path, ...] = ()  # the run's checkpoints when this was chosen; none for a new run
    damaged: tuple[Path, ...] = ()
    first_step: int = 0
    needs_validation: bool = False  # the checkpoint ends an epoch, and its job ended before validating it
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def starting_point(
    run: RunDirectory, new: Snapshot, blueprint: Blueprint, init: Path | None, parent: Path | None
) -> Start:
    """`new` is the run as it is asked for, without weights. Writes nothing.

    The run's own checkpoint wins over `init` and `parent`, so that the command that began a run also resumes it.
    """
    if parent is not None and run.path.resolve() in (parent.resolve(), parent.resolve().parent.parent):
        raise InputError(f"--from {parent}: a branch is a new run, so it needs another --out than {run.path}")
    if found := tuple(run.checkpoints().values()):
        return _resumed(run, new, found)
    if parent is not None:
        given = read_pretrained(parent, blueprint=blueprint, classes=new.network.classes)
        return _branched(new, given) if given.seen is None else _continued(new, given)
    if init is None:
        return Start(replace(new, weights=new.network.initial_weights(new.recipe.seed)))
    snapshot, notes = transfer(read_pretrained(init, blueprint=blueprint, classes=new.network.classes), new)
    return Start(snapshot, notes=tuple(notes))


def take_over(run: RunDirectory, start: Start, data: Path) -> list[str]:
    """Locks the run and makes its files agree with the start. Returns any warnings."""
    lock_problem, snapshot = run.claim(), start.snapshot
    if tuple(run.checkpoints().values()) != start.found:
        raise InputError(f"{run.path}: another job wrote to it while this one was starting; run the command again")
    run.begin(snapshot.recipe, snapshot.step if start.found else 0, Marker(str(data.absolute()), start.first_step))
    with run.writing():
        for path in start.damaged:
            path.replace(f"{path}.damaged")
        for step, path in checkpoints_in(run.replay_folder).items():
            if step > snapshot.step or not start.found:
                path.unlink()
    if not start.found:
        write_checkpoint(run.replay_folder / checkpoint_name(snapshot.step), snapshot)
        if snapshot.step:  # the parent may drop its checkpoint before the branch has saved one
            write_checkpoint(run.checkpoint_folder / checkpoint_name(snapshot.step), snapshot)
    if lock_problem:
        return [f"{run.path} cannot be locked ({lock_problem}), so nothing stops a second job from writing to it"]
    return []


def _resumed(run: RunDirectory, new: Snapshot, found: tuple[Path, ...]) -> Start:
    damage: list[DamagedFileError] = []
    file = first_intact(reversed(found), damage.append)
    stored = file.snapshot()
    # Runs that began when fp32 was the default go on under the command that began them.
    new, notes = _keeping(stored, new, ("reduce", *IMAGE_KEYS))
    if changes := differences.over_time(_changes(stored, new)):
        raise InputError(
            f"{file.path}: belongs to a different run ({changes}). Undo that, "
            "or branch a new run from it with --from and another --out"
        )
    warnings = [
        f"passing over a damaged checkpoint, {error}; it is kept as {error.path.name}.damaged" for error in damage
    ]
    if changes := differences.over_time(differences.in_keys(stored.environment, new.environment)):
        warnings.append(f"the bits may differ from an uninterrupted run's, because {changes}")
    if any(differences.in_validation_data(stored.data, new.data)):
        warnings.append("the validation images have changed, so earlier accuracies and the best checkpoint may mislead")
    first_step, validations = run.marker().first_step, run.records("val", stored.step)
    assert new.steps_per_epoch
    return Start(
        replace(new, weights=stored.weights, state=stored.state, step=stored.step),
        found,
        tuple(error.path for error in damage),
        first_step,
        new.recipe.validates_after(stored.step, new.steps_per_epoch) and stored.step not in (first_step, *validations),
        (*notes, f"resuming after step {stored.step}"),
        tuple(warnings),
    )


def _keeping(stored: Snapshot, new: Snapshot, keys: tuple[str, ...]) -> tuple[Snapshot, list[str]]:
    """With the stored values of those keys, where the recipe does not set them."""
    values = {key: getattr(stored.recipe, key) for key in keys if key not in new.recipe.model_fields_set}
    kept = {key: value for key, value in values.items() if value != getattr(new.recipe, key)}
    return with_keys(new, kept), [f"keeping the run's {key}: {value}" for key, value in kept.items()]


def _branched(new: Snapshot, parent: Pretrained) -> Start:
    stored, origin = parent.stored, f"--from {parent.origin}"
    if not stored or not stored.state:
        raise InputError(f"{origin}: has no optimiser state; to start from its weights alone, use --init")
    kinds = state_kinds(new.recipe)
    if (SQUARES in kinds) != (SQUARES in stored.state):
        names = f"{stored.recipe.optimizer.name}, which {new.recipe.optimizer.name}"
        raise InputError(f"{origin}: has the state of {names} cannot use; to start from its weights, use --init")
    state = {kind: own for kind, own in stored.state.items() if kind in kinds}
    new, notes = _keeping(stored, new, IMAGE_KEYS)
    new.network.check_weights(stored.weights, parent.origin)
    if stored.class_names != new.class_names:
        raise InputError(f"{origin}: has other classes than the data; to start from its weights, use --init")
    assert new.steps_per_epoch and stored.steps_per_epoch
    # With another batch or data set, the branch keeps its place in epochs, which is what schedules go by.
    step = stored.step * new.steps_per_epoch // stored.steps_per_epoch
    if step >= new.recipe.total_steps(new.steps_per_epoch):
        epochs = f"{stored.step / stored.steps_per_epoch:g} epochs, so epochs"
        done = f"{step} updates, so max_batches" if new.recipe.max_batches else epochs
        raise InputError(f"{origin}: has already trained for {done} must be more than that")
    changes = differences.over_time(_changes(stored, new)) or "nothing has changed"
    return Start(
        replace(new, weights=stored.weights, state=state, step=step),
        first_step=step,
        notes=(*notes, f"branching from {parent.origin} after step {step}: {changes}"),
    )


def _continued(new: Snapshot, parent: Pretrained) -> Start:
    """Goes on where Darknet left off. Its files hold no momentum."""
    assert new.steps_per_epoch and parent.seen is not None
    step, total = parent.seen // new.recipe.batch, new.recipe.total_steps(new.steps_per_epoch)
    if step >= total:
        raise InputError(f"--from {parent.origin}: has made {step} updates of {total}; to start again, use --init")
    new.network.check_weights(parent.tensors, parent.origin)
    note = f"going on from {parent.origin} after step {step}, with no momentum"
    return Start(replace(new, weights=parent.tensors, step=step), first_step=step, notes=(note,))


def _changes(stored: Snapshot, new: Snapshot) -> Iterator[Difference]:
    """Those that can alter the result."""
    for change in differences.in_keys(differences.deciding_keys(stored.recipe), differences.deciding_keys(new.recipe)):
        if change.what != "precision" or stored.environment.get("precision") != new.environment["precision"]:
            yield change
    yield from differences.in_layers(stored.network.layers, new.network.layers)
    yield from differences.in_training_data(*(LabelledData(one.class_names, one.data) for one in (stored, new)))
