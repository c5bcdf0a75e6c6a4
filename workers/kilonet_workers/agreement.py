"""Makes sure that all ranks mean the same run. If they did not, they would hang or train a mixture."""

from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.snapshot import DataFingerprint
from kilonet.models.lookup import Blueprint
from kilonet_workers.data.discovery import DataSet, open_data_set
from kilonet_workers.data.fingerprint import fingerprint
from kilonet_workers.job import Job
from kilonet_workers.run import differences
from kilonet_workers.run.differences import Difference, LabelledData


def check_same_recipe(job: Job, blueprint: Blueprint, stop_after: int | None) -> None:
    keys = differences.all_keys(blueprint.recipe) | {"--stop-after": stop_after}
    first_keys, first_layers = job.comm.broadcast((keys, blueprint.layers))
    found = [*differences.in_keys(first_keys, keys), *differences.in_layers(first_layers, blueprint.layers)]
    job.on_all(lambda: _refuse("recipes", found))


def open_same_data(job: Job, root: Path) -> tuple[DataSet, DataFingerprint]:
    """Ranks that see rank 0's very folder take its index. Any other indexes its own copy, which must be the same."""
    first_data, first_print = job.on_first(lambda: _open(root))
    first_folder = job.comm.broadcast(_identity(root))

    def open_own() -> DataSet:
        if job.is_first or _identity(root) == first_folder:
            return first_data
        data, own_print = _open(root)
        labelled = LabelledData(first_data.class_names, first_print), LabelledData(data.class_names, own_print)
        _refuse(
            "data", [*differences.in_training_data(*labelled), *differences.in_validation_data(first_print, own_print)]
        )
        return data

    return job.on_all(open_own), first_print


def mixed_environments(job: Job, environment: dict[str, str]) -> list[str]:
    """A warning if the ranks' hardware or libraries are not all the same."""
    everyone = job.comm.allgather(environment)
    for rank, theirs in enumerate(everyone):
        if found := differences.between_ranks(differences.in_keys(everyone[0], theirs)):
            return [f"the bits will depend on the ranks, which are not all alike. Rank {rank}: {found}"]
    return []


def _open(root: Path) -> tuple[DataSet, DataFingerprint]:
    data = open_data_set(root)
    return data, fingerprint(data)


def _identity(root: Path) -> tuple[object, ...]:
    """The same on every node for a folder on a shared file system, and not for copies. Device numbers would not be."""
    return (root, root.stat().st_ino, root.stat().st_ctime_ns) if root.is_dir() else ()


def _refuse(subject: str, found: list[Difference]) -> None:
    if found:
        raise InputError(f"the ranks see different {subject}: {differences.between_ranks(found)}")
