"""Assigning samples to ranks, and the loader processes."""

import os
import signal
import subprocess
import sys
import threading
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilonet.config.recipe import Recipe
from kilonet.images.transforms import RandomCrop
from kilonet_workers.data.discovery import open_data_set
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.data.loading.pool import Pool
from kilonet_workers.data.sampling import sample_training_batches, sample_validation_batches
from tests.support import forms
from tests.support.commands import REPOSITORY
from tests.support.datasets import write_folders
from tests.support.stuck_reads import FailingTask, StuckTask, UnreadableTask

CROP = RandomCrop(12, (0.3, 1.0), (0.75, 1.33), flip=True)
RECIPE = Recipe(model="test", batch=10, micro_batch=5)
counts = st.integers(1, 6)


def triples(batches):
    return [triple for sampled in batches for triple in zip(*(values.tolist() for values in sampled[:3]), strict=True)]


@given(counts, counts, counts, st.integers(0, 40), st.integers(1, 9))
def test_every_update_has_the_same_samples_on_any_number_of_ranks(micro_batch, micro_batches, ranks, spare, step):
    recipe = Recipe(model="test", batch=micro_batch * micro_batches, micro_batch=micro_batch)

    def assigned(rank, size):
        batches = sample_training_batches(
            recipe, np.zeros(recipe.batch + spare, int), range(step, step + 1), rank, size
        )
        return [triples([sampled]) for sampled in batches]

    assert sorted(part for rank in range(ranks) for part in assigned(rank, ranks)) == sorted(assigned(0, 1))


def test_an_epoch_is_a_permutation_and_the_next_is_another():
    first, second = (
        triples(sample_training_batches(RECIPE, np.zeros(103, int), steps, 0, 1))
        for steps in (range(1, 11), range(11, 21))
    )
    orders = [[index for index, _, _ in epoch] for epoch in (first, second)]
    assert all(len(set(order)) == 100 and order != sorted(order) for order in orders) and orders[0] != orders[1]
    assert len({key for _, *keys in first + second for key in keys}) == 400
    assert triples(sample_training_batches(RECIPE, np.zeros(103, int), range(8, 21), 0, 1)) == (first + second)[70:]
    assert (
        triples(sample_training_batches(RECIPE.model_copy(update={"seed": 1}), np.zeros(103, int), range(1, 11), 0, 1))
        != first
    )


@given(st.lists(st.integers(0, 70), min_size=2, max_size=12).filter(any), st.integers(1, 20), st.integers(0, 3))
def test_balanced_sampling_evens_out_the_classes_and_the_images_within_each(sizes, batch, epoch):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    recipe = Recipe(model="test", batch=batch, sampling="balanced")
    length = recipe.steps_per_epoch(len(labels))
    batches = sample_training_batches(recipe, labels, range(epoch * length + 1, (epoch + 1) * length + 1), 0, 1)
    seen = np.bincount(np.concatenate([sampled.indices for sampled in batches]), minlength=len(labels))
    by_class = [seen[labels == label] for label in np.unique(labels)]
    assert seen.sum() == length * batch and np.ptp([class_counts.sum() for class_counts in by_class]) <= 1
    assert all(np.ptp(class_counts) <= 1 for class_counts in by_class)


@given(st.integers(1, 100), counts, counts)
def test_every_validation_image_counts_once(samples, batch, ranks):
    assigned = [
        sampled.indices for rank in range(ranks) for sampled in sample_validation_batches(samples, batch, rank, ranks)
    ]
    assert sorted(np.concatenate(assigned)) == list(range(samples))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1, 3, 7])
def test_any_count_of_workers_gives_each_samples_own_crop(data, workers):
    split = open_data_set(data).train

    def check(batch):
        for row, (index, key, _) in enumerate(triples([batch.sampled])):
            assert np.array_equal(batch.images[row], CROP.of_file(split.location(index).read(), "", key))
            assert batch.labels[row] == index // 16
        return len(batch.sampled.indices)

    with Loader(5, 12 * 12 * 3, workers) as loader:
        seen = 0
        for batch in loader.stream(split, CROP, sample_training_batches(RECIPE, np.zeros(48, int), range(1, 7), 0, 1)):
            seen += sum(map(check, loader.stream(split, CROP, sample_validation_batches(7, 5, 0, 1))))
            seen += check(batch)
    assert seen == 12 * (5 + 7)


def test_a_rank_reads_only_its_own_samples(tmp_path):
    split = open_data_set(write_folders(tmp_path)).train
    first_ranks, second_ranks = (
        list(sample_training_batches(RECIPE, np.zeros(48, int), range(1, 5), rank, 2)) for rank in (0, 1)
    )
    for index, _, _ in triples(second_ranks):
        Path(split.location(index).path).unlink()
    with Loader(5, 12 * 12 * 3, 2) as loader:
        assert [batch.bad for batch in loader.stream(split, CROP, iter(first_ranks))] == [{}] * 4
        assert next(loader.stream(split, CROP, iter(second_ranks))).bad.keys() >= set(second_ranks[0].indices)


def test_workers_load_neither_mpi_nor_cuda_and_a_dead_one_is_an_error(data):
    with Loader(5, 12 * 12 * 3, 1) as loader:
        batches = loader.stream(
            open_data_set(data).train, CROP, sample_training_batches(RECIPE, np.zeros(48, int), range(1, 50), 0, 1)
        )
        next(batches)
        worker = loader.processes[0].pid
        libraries = Path(f"/proc/{worker}/maps").read_text()
        assert "_imaging" in libraries and not any(name in libraries for name in ("libmpi", "cupy", "llvmlite"))
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(ChildProcessError, match=f"loader process {worker} ended with status -9"):
            list(batches)


@pytest.mark.parametrize(("task", "cause"), [(FailingTask, "ZeroDivisionError"), (UnreadableTask, "ValueError")])
def test_a_worker_with_a_stuck_read_still_ends_on_an_unexpected_error(monkeypatch, capfd, task, cause):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)
    with Pool(1) as pool:
        if task is UnreadableTask:
            pool.submit(StuckTask())
        result = pool.submit(task())
        assert pool.processes[0].wait(60) == 1
        with pytest.raises(ChildProcessError, match="ended with status 1"):
            result()
    assert cause in capfd.readouterr().err


def test_a_worker_with_a_stuck_read_ends_quietly_when_its_rank_hangs_up():
    ours, theirs = Pipe()
    os.ftruncate(memory := os.memfd_create("test"), 1)
    descriptors = theirs.fileno(), memory
    with ours:
        ours.send(StuckTask())
    serving = f"from kilonet_workers.data.loading.worker import serve; serve(*{descriptors})"
    done = subprocess.run(
        [sys.executable, "-c", serving], pass_fds=descriptors, cwd=REPOSITORY, capture_output=True, timeout=60
    )
    theirs.close()
    os.close(memory)
    assert (done.returncode, done.stderr) == (0, b"")


def test_one_process_loads_several_data_sets_and_keeps_nothing_of_them(tmp_path):
    def load_labels():
        split = open_data_set(root).validation
        with Loader(5, 12 * 12 * 3, 1) as loader:
            batches = loader.stream(split, CROP, sample_validation_batches(len(split), 5, 0, 1))
            return [label for batch in batches for label in batch.labels[: len(batch.sampled.indices)].tolist()]

    def resources():
        return set(Path("/proc/self/fd").iterdir()), set(threading.enumerate())

    before = resources()
    root = write_folders(tmp_path / "set")
    assert load_labels() == [0, 0, 0, 1, 1, 2, 2]
    (root / "val/blue/00.JPEG").unlink()
    assert load_labels() == [0, 0, 1, 1, 2, 2]
    root = forms.imagenette(tmp_path)
    assert load_labels() == sorted(label for _, _, label in forms.VAL)
    assert all(now <= then for now, then in zip(resources(), before, strict=True))
