"""Data that changes under a run: no step that used other bytes is ever saved."""

import os
import shutil
import tarfile
import zipfile

import pytest

from kilonet.host.storage_faults import StorageError
from kilonet_workers.data.discovery import open_data_set
from kilonet_workers.data.spot_check import SpotCheck
from tests.support.commands import assert_same_run, command, kilonet, records, saved_steps, success
from tests.support.datasets import write_folders
from tests.support.jobs import Gate, RunningJob


def write_archive(path, folder, reverse):
    """The same files under the same names, in one order or the other."""
    files = sorted(folder.glob("*/*/*"), reverse=reverse)
    with zipfile.ZipFile(path, "w") if path.suffix == ".zip" else tarfile.open(path, "w") as archive:
        for file in files:
            (archive.write if path.suffix == ".zip" else archive.add)(file, str(file.relative_to(folder)))
    return path


def changed_in_mid_run(train, run, tmp_path, change, *options):
    gate = Gate(tmp_path)
    with RunningJob(command(*train, gate.model, *options)) as job:
        job.wait_until(gate.is_reached)
        job.wait_until(lambda: saved_steps(run))
        change()
        gate.open()
        return job.end(), job.output()


def assert_ends_unsaved(run, status, output):
    assert status == 1 and "has changed since the job began" in output, output
    assert saved_steps(run) == [4] and len(records(run, "val")) == 1


def overwrite_keeping_times(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("suffix", "in_place", "options"),
    [
        ("tar", False, ()),
        pytest.param("tar", True, ("--workers", 1), marks=pytest.mark.slow),
        pytest.param("zip", False, ("-n", 2), marks=pytest.mark.slow),
    ],
)
def test_a_replaced_archive_ends_the_job_and_the_next_indexes_it_again(
    train, run, data, tmp_path, suffix, in_place, options
):
    archive, other = (write_archive(tmp_path / f"{n}.{suffix}", data, reverse=n == 1) for n in range(2))
    train = *train, "--data", archive
    success(*train, "--out", tmp_path / "undisturbed")

    def change():
        overwrite_keeping_times(archive, other.read_bytes()) if in_place else other.replace(archive)

    assert_ends_unsaved(run, *changed_in_mid_run(train, run, tmp_path, change, *options))
    kilonet(*train)
    assert_same_run(run, tmp_path / "undisturbed")


@pytest.mark.slow
def test_a_rewritten_shard_of_a_pack_ends_the_job(train, run, data, tmp_path):
    kilonet("data", "pack", data, tmp_path / "pack")
    shard = next((tmp_path / "pack").glob("*train*.tar"))
    ending = changed_in_mid_run(
        (*train, "--data", shard.parent), run, tmp_path, lambda: shard.write_bytes(shard.read_bytes()[::-1])
    )
    assert_ends_unsaved(run, *ending)


def swap_classes(data):
    for old, new in (("red", "aside"), ("blue", "red"), ("aside", "blue")):
        (data / "train" / old).rename(data / "train" / new)


def overwrite_images(data):
    for image in data.glob("train/red/*"):
        shutil.copyfile(data / "train/blue/00.JPEG", image)


@pytest.mark.slow
@pytest.mark.parametrize("change", [swap_classes, overwrite_images])
def test_loose_files_that_are_replaced_end_the_job(train, run, data, tmp_path, change):
    copy = shutil.copytree(data, tmp_path / "data")
    assert_ends_unsaved(run, *changed_in_mid_run((*train, "--data", copy), run, tmp_path, lambda: change(copy)))


def test_a_swap_of_two_small_classes_among_many_images_is_noticed(tmp_path):
    data = write_folders(tmp_path / "data", train=(1, 1, 1))
    shutil.copytree(data / "train/green", data / "train/a_large_class")
    for index in range(1, 1500):
        os.link(data / "train/green/00.JPEG", data / f"train/a_large_class/{index}.JPEG")
    spot_check = SpotCheck([open_data_set(data).train])
    spot_check.check()
    swap_classes(data)
    with pytest.raises(StorageError, match=r"train/blue/00\.JPEG: has changed"):
        spot_check.check()


@pytest.mark.slow
def test_new_links_and_modes_do_not_count_as_changes(train, run, data, tmp_path, finished_run):
    copy = shutil.copytree(data, tmp_path / "data")

    def link_and_share():
        shutil.copytree(copy, tmp_path / "subset", copy_function=os.link)
        for image in copy.glob("*/*/*"):
            image.chmod(0o664)

    assert changed_in_mid_run((*train, "--data", copy), run, tmp_path, link_and_share)[0] == 0
    assert_same_run(run, finished_run)


@pytest.mark.slow
def test_a_staged_copy_is_read_to_the_end(train, run, data, tmp_path):
    archive, other = (write_archive(tmp_path / f"{n}.tar", data, reverse=n == 1) for n in range(2))
    train = *train, "--data", archive
    success(*train, "--out", tmp_path / "undisturbed")
    assert changed_in_mid_run(train, run, tmp_path, lambda: other.replace(archive), "--stage", "memory")[0] == 0
    assert_same_run(run, tmp_path / "undisturbed")
