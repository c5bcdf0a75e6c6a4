"""Starts a new run from another's weights, optimiser state and position in its schedule, as `train --from` does."""

from dataclasses import replace

from kilonet.errors import InputError
from kilonet.formats.imagenet import nfc_normalized
from kilonet.formats.pretrained import Pretrained
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import HostArray
from kilonet_workers.run import differences


def stored_state(parent: Pretrained) -> Snapshot:
    """The parent's snapshot. Raises InputError if it has no optimiser state to go on from."""
    if not parent.stored or not parent.stored.state:
        raise InputError(f"--from {parent.origin}: has no optimiser state; to start from its weights alone, use --init")
    return parent.stored


def branched(new: Snapshot, parent: Pretrained) -> tuple[Snapshot, list[str]]:
    """Gives `new` the parent's weights, state and step. Also returns lines for the log that say what changes."""
    if parent.images_seen is not None:
        return _from_image_count(new, parent, parent.images_seen)
    stored, origin, kinds = stored_state(parent), f"--from {parent.origin}", new.recipe.state_kinds
    if new.recipe.optimizer.family != stored.recipe.optimizer.family:
        names = f"{stored.recipe.optimizer.name}, which {new.recipe.optimizer.name}"
        raise InputError(f"{origin}: has the state of {names} cannot use; to start from its weights, use --init")
    stored, notes = _for_classes(parent, stored, new)
    new.network.check_weights(stored.weights, parent.origin)
    state = {kind: tensors for kind, tensors in stored.state.items() if kind in kinds}
    assert new.steps_per_epoch and stored.steps_per_epoch
    # With another batch or data set, the branch keeps its position in epochs, which schedules count in.
    step = stored.step * new.steps_per_epoch // stored.steps_per_epoch
    if step >= new.recipe.total_steps(new.steps_per_epoch):
        epochs = f"{stored.step / stored.steps_per_epoch:g} epochs, so epochs"
        done = f"{step} updates, so max_batches" if new.recipe.max_batches else epochs
        raise InputError(f"{origin}: has already trained for {done} must be more than that")
    changes = differences.over_time(differences.in_runs(stored, new)) or "nothing has changed"
    branch = replace(new, weights=stored.weights, state=state, step=step)
    summary = f"branching from {parent.origin} after step {step}: {changes}"
    return branch, [summary, *notes, _describe_learning_rates(stored, branch)]


def _for_classes(parent: Pretrained, stored: Snapshot, new: Snapshot) -> tuple[Snapshot, list[str]]:
    """The parent with its classifier and that layer's state reordered or reset for the data's classes, and notes."""
    head, order = new.network.head, _class_order(stored, new)
    if order is not None:

        def in_order(tensors: dict[str, HostArray]) -> dict[str, HostArray]:
            return {name: values[order] if order and name in head else values for name, values in tensors.items()}

        state = {kind: in_order(tensors) for kind, tensors in stored.state.items()}
        return replace(stored, weights=in_order(stored.weights), state=state), []
    if stored.data.content_digest != new.data.content_digest:
        raise InputError(
            f"--from {parent.origin}: has other classes than the data; to start from its weights, use --init"
        )
    fresh = {name: new.network.initial_tensor(name, new.recipe.seed) for name in head}
    state = {}
    for kind, tensors in stored.state.items():
        initial = new.recipe.initial_state(kind, fresh)
        state[kind] = tensors | {name: initial[name] for name in head if name in tensors}
    note = "the same images now have other classes, so the classifier starts afresh"
    return replace(stored, weights=stored.weights | fresh, state=state), [note]


def _class_order(stored: Snapshot, new: Snapshot) -> list[int] | None:
    """The parent's index of each class. Empty if the order is the same, and None if they are other classes."""
    is_renamed = stored.data.names_digest == new.data.names_digest and stored.network.classes == new.network.classes
    if stored.class_names == new.class_names or is_renamed:
        return []
    indices = {nfc_normalized(name): index for index, name in enumerate(stored.class_names)}
    # Runs with checkpoints before version 5 may have a zip's UTF-8 names as code page 437.
    spellings = ((nfc_normalized(name), name.encode(errors="replace").decode("cp437")) for name in new.class_names)
    order = [indices.get(right, indices.get(garbled, -1)) for right, garbled in spellings]
    return order if sorted(order) == list(range(len(stored.class_names))) else None


def _describe_learning_rates(parent: Snapshot, branch: Snapshot) -> str:
    assert parent.steps_per_epoch and branch.steps_per_epoch
    recipe, steps_per_epoch = branch.recipe, branch.steps_per_epoch
    total, warmup = recipe.total_steps(steps_per_epoch), recipe.warmup_steps(steps_per_epoch)
    last = parent.recipe.learning_rate(parent.steps_per_epoch, max(parent.step, 1))
    first, final = (recipe.learning_rate(steps_per_epoch, step) for step in (branch.step + 1, total))
    rise = f", rises to {recipe.peak_lr:.3g} at step {warmup}" if branch.step + 1 < warmup < total else ""
    return (
        f"the learning rate was {last:.3g}. It goes on at {first:.3g}{rise}, "
        f"and follows the {recipe.schedule.name} schedule to {final:.3g} at step {total}"
    )


def _from_image_count(new: Snapshot, parent: Pretrained, images_seen: int) -> tuple[Snapshot, list[str]]:
    """Branches from a file that records how many images it has seen, and holds no optimiser state."""
    assert new.steps_per_epoch
    step, total = images_seen // new.recipe.batch, new.recipe.total_steps(new.steps_per_epoch)
    if step >= total:
        raise InputError(f"--from {parent.origin}: has made {step} updates of {total}; to start again, use --init")
    new.network.check_weights(parent.tensors, parent.origin)
    note = f"going on from {parent.origin} after step {step}, with no momentum"
    return replace(new, weights=parent.tensors, step=step), [note]
