"""Compares each rank's recipe, data set and environment with rank 0's. All ranks call these functions together."""

from collections.abc import Callable, Iterable
from pathlib import Path

from kilonet.models.blueprint import Blueprint
from kilonet_workers.data.discovery import DataSet, ValidationOptions, open_data_set
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.agreement import check_agreement, open_on_all
from kilonet_workers.distributed.job import Job
from kilonet_workers.run import differences
from kilonet_workers.run.differences import LabelledData


def check_same_recipe(job: Job, blueprint: Blueprint | None, stop_after: int | None) -> None:
    """Raises if the ranks were given different recipes. Without a blueprint, all will use rank 0's stored one."""
    keys = {**differences.all_keys(blueprint.recipe), **blueprint.model.identity()} if blueprint else {}
    keys["--stop-after"] = stop_after
    found = differences.in_keys(job.comm.broadcast(keys), keys)
    check_agreement(job, "recipes", differences.between_ranks(found))


def open_same_data(job: Job, root: Path, options: ValidationOptions) -> DataSet:
    """Opens the data set on every rank, and raises if their images or labels differ."""
    first, own = open_on_all(
        job, lambda: open_data_set(root, options), lambda data: _paths(root, (data.train, data.validation))
    )
    first_fingerprint, own_fingerprint = first.fingerprint(), own.fingerprint()
    labelled = LabelledData(first.class_names, first_fingerprint), LabelledData(own.class_names, own_fingerprint)
    found = [
        *differences.in_training_data(*labelled),
        *differences.in_validation_data(first_fingerprint, own_fingerprint),
    ]
    check_agreement(job, "data", differences.between_ranks(found))
    return own


def open_same_validation(job: Job, root: Path, open_split: Callable[[], Split]) -> Split:
    """Opens a validation split on every rank, and raises if their images differ."""
    first, own = open_on_all(job, open_split, lambda split: _paths(root, [split]))
    hashes = [{"the hash of the images": split.digests} for split in (first, own)]
    check_agreement(job, "data", differences.between_ranks(differences.in_keys(*hashes)))
    return own


def mixed_environments(job: Job, environment: dict[str, str]) -> list[str]:
    """A warning if the ranks' hardware or libraries are not all the same, or else an empty list."""
    everyone = job.comm.allgather(environment)
    for rank, theirs in enumerate(everyone):
        if found := differences.between_ranks(differences.in_keys(everyone[0], theirs)):
            return [f"the results will depend on the ranks, which are not all alike. Rank {rank}: {found}"]
    return []


def _paths(root: Path, splits: Iterable[Split]) -> list[Path]:
    """The data set's path, and for each split its first archive, which may be a converted one, or its folder."""
    sources = (split.archives[0].path if split.archives else split.folder for split in splits)
    return [root, *(Path(source) for source in sources if source)]
