"""A save is never lost to the terminal, a logger, a class's name, or a storage fault that passes."""

import builtins
import errno
import io
import os
import pty
import shutil
import signal
import subprocess
from dataclasses import replace
from itertools import count

import pytest

import kilonet as api
from kilonet.formats import snapshot
from kilonet.formats.runs import checkpoint_path
from kilonet.host import storage_faults
from kilonet_workers.data import location
from kilonet_workers.run.directory import RunDirectory
from tests.support.commands import (
    HANG_S,
    assert_same_run,
    command,
    in_this_process,
    kilonet,
    latest_tensors,
    records,
    refusal,
    saved_steps,
    success,
)
from tests.support.jobs import Gate, RunningJob, hooked_model, kill, wait_until

alone_and_on_ranks = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "mpi"), [(1, "mpich"), (2, "mpich"), (2, "openmpi")], indirect=["mpi"])
def test_ctrl_c_saves_though_it_also_ends_tee(train, run, tmp_path, ranks, mpi):
    gate = Gate(tmp_path)
    with RunningJob(command(*train, gate.model, "-n", ranks), piped=True) as job:
        job.wait_until(gate.is_reached)
        for pid in job.pids("reader"):
            kill(pid)
        os.killpg(job.process.pid, signal.SIGINT)
        gate.open()
        assert job.end() == 75
    assert (
        saved_steps(run)[-1] == records(run, "train")[-1]["step"] and (run / "run.state").read_text() == "interrupted\n"
    )


@alone_and_on_ranks
@pytest.mark.parametrize("redirection", ["2>&1 | true", ">&- 2>&- <&-", ">/dev/full 2>&1"])
def test_output_that_goes_nowhere_ends_no_run(train, run, tmp_path, finished_run, redirection, ranks):
    noisy = hooked_model(tmp_path, "print('from the model'); ctypes.CDLL(None).write(1, b'from a ' b'library', 14)")
    script = f'set -o pipefail; "$@" {redirection}'
    subprocess.run(["bash", "-c", script, "bash", *command(*train, noisy, "-n", ranks)], check=True, timeout=HANG_S)
    assert_same_run(run, finished_run)
    assert not any(b"from a library" in path.read_bytes() for path in run.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("reader_wakes", [False, True])
def test_a_reader_that_hangs_holds_no_run_up(train, run, tmp_path, finished_run, ranks, reader_wakes):
    more_than_a_pipe_holds = "rank or print(*range(100_000), sep='\\n', flush=True)"
    arguments = command(*train, hooked_model(tmp_path, more_than_a_pipe_holds), "-n", ranks, "--stall-limit", 20)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        wait_until(lambda: RunDirectory(run).state() == "finished" or job.poll() is not None)
        if reader_wakes:
            output = job.stdout.read()
            assert "".join(f"{number}\n" for number in range(100_000)) in output and f"finished {run}" in output
        assert job.wait(HANG_S) == 0
    assert_same_run(run, finished_run)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("nohup", [False, True])
def test_a_terminal_that_closes_saves_and_stops_unless_under_nohup(train, run, tmp_path, ranks, nohup):
    gate, (terminal, device) = Gate(tmp_path), pty.openpty()
    ignoring = ["env", "--ignore-signal=HUP" if nohup else "--default-signal=HUP"]
    arguments = ["setsid", "--ctty", *ignoring, *command(*train, gate.model, "epochs=30", "-n", ranks)]
    with subprocess.Popen(
        arguments, stdin=device, stdout=device, stderr=device, env=os.environ | {"TERM": "xterm"}
    ) as job:
        os.close(device)
        wait_until(lambda: gate.is_reached() or job.poll() is not None)
        os.close(terminal)
        gate.open()
        assert job.wait(HANG_S) == (0 if nohup else 75)
    assert saved_steps(run)[-1] == records(run, "train")[-1]["step"]


BREAKING = {
    "train.log": "(here / 'run/train.log').unlink(); (here / 'run/train.log').symlink_to('/dev/full')",
    "insights": "import shutil; shutil.rmtree(here / 'run/insights')",
    "TensorBoard": (
        "fds = pathlib.Path('/proc/self/fd').iterdir(); "
        "(events,) = (int(fd.name) for fd in fds if 'tfevents' in os.path.realpath(fd)); "
        "os.dup2(os.open('/dev/full', os.O_WRONLY), events)"
    ),
}


@pytest.mark.parametrize("logger", BREAKING)
def test_a_failing_logger_gives_one_warning(train, run, tmp_path, finished_run, logger):
    output = kilonet(*train, hooked_model(tmp_path, BREAKING[logger]), "--tensorboard").stdout
    (warning,) = (line for line in output.splitlines() if "training goes on without" in line)
    assert logger in warning and "/proc" not in warning
    assert_same_run(run, finished_run)


def test_records_that_cannot_be_written_cost_no_checkpoint_and_follow_later(train, run, tmp_path, finished_run):
    gate = Gate(tmp_path)
    with RunningJob(command(*train, gate.model)) as job:
        job.wait_until(gate.is_reached)
        (run / "metrics.jsonl").rename(tmp_path / "aside")
        (run / "metrics.jsonl").mkdir()
        gate.open()
        assert job.end() == 0 and "metrics.jsonl: cannot be written" in job.output()
    assert latest_tensors(run)["layers.5.bias"].tobytes() == latest_tensors(finished_run)["layers.5.bias"].tobytes()


def test_a_record_that_was_torn_is_written_again_whole(train, run, tmp_path, finished_run):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))".format
    tearing = (
        "import resource; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); time.sleep(0.5); "
        + limit("(here / 'run/metrics.jsonl').stat().st_size + 30")
        + f"; Replica.update = lambda *a: ({limit(-1)}, original(*a))[1]"
    )
    assert "records, which are kept" in kilonet(*train, hooked_model(tmp_path, tearing)).stdout
    assert_same_run(run, finished_run)


def test_names_that_are_not_utf_8_open_again(train, recipe, data, tmp_path):
    odd, name = tmp_path / os.fsdecode(b"d\xe9j\xe0"), os.fsdecode(b"caf\xe9")
    shutil.copytree(data, odd / "data")
    for split in ("train", "val"):
        (odd / "data" / split / "red").rename(odd / "data" / split / name)
    hooked_model(odd, "pass")
    (odd / "mine.yaml").write_text(f"extends: {recipe}\nmodel: net.py\n")
    run = odd / "run"
    kilonet("train", odd / "mine.yaml", *train[2:], "--data", odd / "data", "--out", run, "--stop-after", 6)
    assert "resuming after step 6" in kilonet("resume", run, "--device", "cpu").stdout
    assert api.load(run, device="cpu", which="best").class_names == ["blue", name, "green"]
    on_cpu = "--device", "cpu"
    assert "caf\\udce9" in success("predict", run, data / "val/red/00.JPEG", *on_cpu)
    assert "100.00%" in success("eval", run, "--data", odd / "data", "--predictions", odd / "found.csv", *on_cpu)
    assert "12/12" in success("status", run) and success("report", run, "--out", odd / "report.html")
    for suffix in ("safetensors", "onnx"):
        success("export", run, odd / f"net.{suffix}")
    assert name in api.load(odd / "net.safetensors", device="cpu").class_names


def test_a_run_that_could_not_read_its_checkpoints_is_refused_at_the_start(train, run, finished_run, monkeypatch):
    whole = snapshot.read_checkpoint(checkpoint_path(finished_run, 12))
    with pytest.raises(api.InputError, match="could not open its own checkpoints"):
        snapshot.check_storable(replace(whole, display_names=("too few",)))
    monkeypatch.setattr(snapshot, "_MAX_METADATA_BYTES", 100)
    assert "could not open its own checkpoints" in refusal(*train) and not run.exists()


class FaultyStorage:
    """Fails some calls in a row on the test's files, as a server does that goes away and comes back."""

    def __init__(self, patch, folder, first, length, number):
        self._folders, self._failing, self._number = (
            (str(folder), "/proc/self/fd"),
            range(first, first + length),
            number,
        )
        self._calls, self.has_failed = count(), False
        for name in ("open", "stat", "listdir", "scandir", "mkdir", "unlink", "replace"):
            patch.setattr(os, name, self._faulty(getattr(os, name)))
        patch.setattr(io, "open", opening := self._faulty(io.open))
        patch.setattr(builtins, "open", opening)

    def _faulty(self, call):
        def faulty(path=".", *arguments, **options):
            if str(path).startswith(self._folders) and next(self._calls) in self._failing:
                self.has_failed = True
                raise OSError(self._number, os.strerror(self._number), str(path))
            return call(path, *arguments, **options)

        return faulty


@pytest.mark.slow
@pytest.mark.parametrize(("length", "number"), [(1, errno.ESTALE), (40, errno.EIO)])
def test_a_passing_fault_at_any_call_is_never_bad_input_and_changes_no_byte(
    recipe, data, tmp_path, monkeypatch, length, number
):
    monkeypatch.setattr(storage_faults.time, "sleep", lambda seconds: None)
    data = shutil.copytree(data, tmp_path / "data")
    train = "train", recipe, "--data", data, "--device", "cpu", "--workers", 0, "--threads", 1, "epochs=1", "--out"
    success(*train, tmp_path / "undisturbed")
    success(*train, tmp_path / "halfway", "--stop-after", 2)
    statuses = set()
    for first in count(0, 7):
        run = shutil.copytree(tmp_path / "halfway", tmp_path / f"run-{first}")
        cache = {"KILONET_CACHE": str(tmp_path / f"cache-{first}")}
        with monkeypatch.context() as patch:
            faults = FaultyStorage(patch, tmp_path, first, length, number)
            done = in_this_process(*train, run, env=cache)
        if not faults.has_failed:
            break
        assert done.returncode in (0, 1), (first, done.stderr)
        statuses.add(done.returncode)
        for lock in [run / "run.lock", *tmp_path.glob(f"cache-{first}/**/*.lock")]:  # this process has not died
            lock.unlink(missing_ok=True)
        assert "damaged" not in done.stdout + success(*train, run, env=cache), first
        assert_same_run(run, tmp_path / "undisturbed")
    assert statuses == {0, 1} and first > 300


def test_a_read_is_tried_again_before_it_fails_the_job(data, monkeypatch):
    monkeypatch.setattr(storage_faults.time, "sleep", lambda seconds: None)
    image = location.Location(str(path := data / "val/red/00.JPEG"))
    expected = path.read_bytes()
    FaultyStorage(monkeypatch, data, 0, 5, errno.ESTALE)
    with pytest.raises(storage_faults.StorageError, match=r"00\.JPEG: cannot be read: Stale file handle"):
        image.read()
    assert image.read() == expected
