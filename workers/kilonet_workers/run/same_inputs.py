"""Makes sure that all ranks mean the same run. If they did not, they would hang or train a mixture."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from kilonet.errors import InputError
from kilonet.models.blueprint import Blueprint
from kilonet_workers.data.discovery import DataSet, Splitting, open_data_set
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job
from kilonet_workers.run import differences
from kilonet_workers.run.differences import Difference, LabelledData

Data = TypeVar("Data")


def check_same_recipe(job: Job, blueprint: Blueprint | None, stop_after: int | None) -> None:
    """Without a blueprint, all take the recipe that rank 0 finds stored."""
    keys, layers = (differences.all_keys(blueprint.recipe), blueprint.layers) if blueprint else ({}, ())
    keys["--stop-after"] = stop_after
    first_keys, first_layers = job.comm.broadcast((keys, layers))
    found = [*differences.in_keys(first_keys, keys), *differences.in_layers(first_layers, layers)]
    job.on_all(lambda: _refuse("recipes", found))


def open_same_data(job: Job, root: Path, splitting: Splitting) -> DataSet:
    first = job.on_first(lambda: open_data_set(root, splitting))
    own = _own_view(job, root, first, (first.train, first.validation), lambda: open_data_set(root, splitting))
    first_print, own_print = first.fingerprint(), own.fingerprint()
    labelled = LabelledData(first.class_names, first_print), LabelledData(own.class_names, own_print)
    found = [*differences.in_training_data(*labelled), *differences.in_validation_data(first_print, own_print)]
    job.on_all(lambda: _refuse("data", found))
    return own


def open_same_validation(job: Job, root: Path, open_own: Callable[[], Split]) -> Split:
    first = job.on_first(open_own)
    own = _own_view(job, root, first, (first,), open_own)
    hashes = [{"the hash of the images": split.digests} for split in (first, own)]
    job.on_all(lambda: _refuse("data", list(differences.in_keys(*hashes))))
    return own


def mixed_environments(job: Job, environment: dict[str, str]) -> list[str]:
    """A warning if the ranks' hardware or libraries are not all the same."""
    everyone = job.comm.allgather(environment)
    for rank, theirs in enumerate(everyone):
        if found := differences.between_ranks(differences.in_keys(everyone[0], theirs)):
            return [f"the bits will depend on the ranks, which are not all alike. Rank {rank}: {found}"]
    return []


def _own_view(job: Job, root: Path, first: Data, splits: Sequence[Split], open_own: Callable[[], Data]) -> Data:
    """Ranks that see rank 0's very files, converted ones too, take its index. Any other opens its own copy."""
    places = (split.archives[0].path if split.archives else split.folder for split in splits)
    paths = [root, *map(Path, filter(None, places))]
    first_identities = job.comm.broadcast(list(map(_identity, paths)))
    return job.on_all(lambda: first if job.is_first or list(map(_identity, paths)) == first_identities else open_own())


def _identity(path: Path) -> tuple[object, ...]:
    """The same on every node for a shared file system, and not for copies. Device numbers would not be."""
    return (path.absolute(), path.stat().st_ino, path.stat().st_ctime_ns) if path.exists() else ()


def _refuse(subject: str, found: list[Difference]) -> None:
    if found:
        raise InputError(f"the ranks see different {subject}: {differences.between_ranks(found)}")
