"""The cached index, converted archives, and staging."""

import errno
import fcntl
import logging
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from kilonet import InputError
from kilonet.host.resources import core_count, usable_cores
from kilonet_workers.data import cache, source
from kilonet_workers.data.discovery import open_data_set, open_validation
from tests.support import forms
from tests.support.commands import assert_same_run, kilonet, records, refusal, success
from tests.support.datasets import contents, copy_as_shards
from tests.support.forms import TRAIN, WNIDS, write_files
from tests.support.jobs import hooked_model
from tests.support.writers import suspended_writers


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("KILONET_CACHE", str(folder))
    return folder


@pytest.mark.parametrize("form", [forms.folders, forms.official, forms.imagenette, forms.parquet, forms.lists])
def test_unchanged_data_is_not_scanned_again(tmp_path, monkeypatch, form):
    root = form(tmp_path)
    first = open_data_set(root)
    (tmp_path / "slurm-1.out").touch()
    monkeypatch.setattr(source, "index_source", None)
    assert open_data_set(root).fingerprint() == first.fingerprint()


FIRST = f"train/{WNIDS[0]}/{TRAIN[0][0]}"


@pytest.mark.parametrize(
    ("form", "change"),
    [
        (forms.folders, lambda root: (root / FIRST).unlink()),
        (forms.folders, lambda root: (root / FIRST).rename(root / "train" / WNIDS[1] / "moved.jpg")),
        (forms.folders, lambda root: (root / FIRST).write_bytes(TRAIN[0][1][::-1])),
        (forms.folders, lambda root: write_files(root, {"train/new/0.jpg": b""})),
        (forms.tiny, lambda root: write_files(root, {f"train/{WNIDS[0]}/images/new.jpg": b""})),
        (forms.tiny, lambda root: swap(root / "val/val_annotations.txt", WNIDS[0], WNIDS[1])),
        (forms.lists, lambda root: swap(root / "train.txt", " 0", " 1")),
        (forms.lists, lambda root: (root / "classes.txt").write_text("a\nb\nc")),
        (forms.webdataset_shards, lambda root: (root / "imagenet1k-train-0001.tar").unlink()),
        (forms.parquet, lambda root: forms.write_parquet(root / "data/train-00000-of-00002.parquet", TRAIN[:3])),
    ],
)
def test_a_change_is_noticed(tmp_path, form, change):
    before = open_data_set(form(tmp_path))
    change(tmp_path)
    after = open_data_set(tmp_path)
    assert (after.class_names, after.fingerprint()) != (before.class_names, before.fingerprint())


def swap(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


def test_an_archive_is_converted_once_and_again_if_the_cache_is_damaged(tmp_path, own_cache, caplog):
    caplog.set_level(logging.INFO)
    root = forms.imagenette(tmp_path)
    wanted = contents(open_data_set(root).train)
    assert caplog.text.count(f"converted once into {own_cache}") == 1
    caplog.clear()
    for index in own_cache.glob("indexes/*.npz"):
        index.write_bytes(index.read_bytes().replace(b"n0144", b"n9999"))
    assert contents(open_data_set(root).train) == wanted and open_data_set(root).class_names == WNIDS
    assert not caplog.records
    shutil.rmtree(own_cache / "converted")
    assert contents(open_data_set(root).train) == wanted
    os.utime(root, (0, 0))
    open_data_set(root)
    assert len(list(own_cache.glob("converted/*/*"))) == 1


def count_scans(monkeypatch, before_each=lambda: None):
    """Returns a list that gets an entry whenever a split is scanned."""
    scans, index_source = [], source.index_source

    def counting(scan, *arguments):
        scans.append(scan)
        before_each()
        return index_source(scan, *arguments)

    monkeypatch.setattr(source, "index_source", counting)
    return scans


def open_twice_at_once(root):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(open_validation, [root, root]))


def test_jobs_that_start_together_scan_once(tmp_path, own_cache, monkeypatch):
    scans = count_scans(monkeypatch, lambda: time.sleep(0.3))
    first, second = open_twice_at_once(forms.folders(tmp_path))
    assert len(scans) == 1 and contents(first) == contents(second)


@pytest.mark.parametrize("error_number", [None, errno.ENOSYS, errno.ENOLCK], ids=["node-local", "ENOSYS", "ENOLCK"])
def test_without_a_shared_flock_jobs_only_repeat_the_scan(tmp_path, own_cache, monkeypatch, error_number):
    def flock(descriptor, operation):
        if error_number:
            raise OSError(error_number, os.strerror(error_number))

    def save_in_step(*arguments, **arrays):
        """Keeps the first writer in the middle of its file until the second has begun its own."""
        first_is_writing.set()
        both_are_writing.wait(30)
        save(*arguments, **arrays)

    def hold_back_the_second():
        if both_are_scanning.wait(30):
            first_is_writing.wait(30)

    both_are_scanning, both_are_writing = threading.Barrier(2), threading.Barrier(2)
    first_is_writing, save = threading.Event(), np.savez
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(np, "savez", save_in_step)
    scans = count_scans(monkeypatch, hold_back_the_second)
    splits = [*open_twice_at_once(forms.folders(tmp_path)), open_validation(tmp_path)]
    assert len(scans) == 2
    for split in splits:
        assert sorted(contents(split)) == sorted((image, label) for _, image, label in forms.VAL)
        assert not split.warnings


def test_a_lock_that_is_never_released_only_delays_indexing(tmp_path, own_cache, monkeypatch):
    wanted = contents(open_validation(forms.folders(tmp_path)))
    (index,) = own_cache.glob("indexes/*.npz")
    index.unlink()
    monkeypatch.setattr(cache, "_INDEX_LOCK_TIMEOUT_S", 0.1)
    with FileLock(f"{index}.lock"):
        assert contents(open_validation(tmp_path)) == wanted and index.exists()


def test_what_a_killed_job_had_begun_goes_when_the_index_is_made_again(tmp_path, own_cache):
    open_data_set(forms.lists(tmp_path))
    cached = [path for path in own_cache.glob("indexes/*") if path.suffix != ".lock"]
    assert {path.suffix for path in cached} == {".npz", ".json"}
    for path in cached:
        path.unlink()
    with suspended_writers(*cached):
        open_data_set(tmp_path)


def test_without_a_cache_only_conversion_fails(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KILONET_CACHE", str(tmp_path / "file/cache"))
    assert "made again at every start" in open_data_set(forms.official(tmp_path)).warnings[0]
    with pytest.raises(InputError, match=r"cannot be written, and converting .*160\.tgz needs .* KILONET_CACHE"):
        open_data_set(forms.imagenette(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["memory", "disk"])
def test_staged_shards_give_the_same_run_without_the_originals(train, data, run, tmp_path, finished_run, place):
    shards, disk = copy_as_shards(data, tmp_path / "shards"), tmp_path / "local disk"
    removing = hooked_model(tmp_path, f"rank or os.rename({str(shards)!r}, here / 'gone')", call=1)
    output = kilonet(*train, removing, "--data", shards, "--stage", disk if place == "disk" else place, mpirun=2).stdout
    assert "staged " in output and len(list(disk.glob("*/*.staged"))) == (place == "disk")
    assert all(0 <= record["data_wait"] <= 1 for record in records(run, "train")) and "data wait" in output
    assert_same_run(run, finished_run)


def test_a_half_staged_copy_does_not_keep_its_room(train, data, tmp_path):
    staging = *train, "--data", copy_as_shards(data, tmp_path / "shards"), "--stage", tmp_path / "disk"
    success(*staging, "--stop-after", 1)
    (staged,) = tmp_path.glob("disk/*/*.staged")
    staged.unlink()
    with suspended_writers(staged):
        success(*staging, "--stop-after", 2)


def test_loose_files_are_not_staged(train, run):
    assert "kilonet data pack" in refusal(*train, "--stage", "memory") and not run.exists()


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("1:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, group, files, cores):
    write_files(
        tmp_path, {"proc/self/cgroup": group} | {Path("sys/fs/cgroup", name): text for name, text in files.items()}
    )
    assert core_count(tmp_path) == (cores or len(usable_cores()))
