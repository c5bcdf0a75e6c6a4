"""Jobs on a real Slurm cluster of two nodes."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import (
    HANG_S,
    OPEN_MPI,
    REPOSITORY,
    SCRIPTS,
    assert_same_run,
    command,
    need,
    records,
)
from tests.support.datasets import shared
from tests.support.jobs import Gate, hooked_model, wait_until

pytestmark = pytest.mark.slow

# Both nodes are this machine, and its only network is loopback.
OPEN_MPI_SITE = "mpi: openmpi\nenvironment:\n  " + "\n  ".join(
    f'{name}: "{value}"'
    for name, value in (
        OPEN_MPI | {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl_tcp_if_include": "lo"}
    ).items()
)


class Cluster:
    def __init__(self, pid, configuration, folder):
        self._enter, self._configuration, self.folder = ["nsenter", "-n", "-t", pid], configuration, folder

    def run(self, *arguments, check=True):
        environment = os.environ | {"SLURM_CONF": self._configuration, "PATH": f"{SCRIPTS}:{os.environ['PATH']}"}
        arguments = [*self._enter, *map(str, arguments)]
        done = subprocess.run(
            arguments, capture_output=True, text=True, env=environment, cwd=self.folder, timeout=HANG_S
        )
        assert not (check and done.returncode), done.stderr
        return done

    def submit(self, train, *options):
        return self.run(*command("slurm", *train[1:], *options, "--submit")).stdout.split()[-1]

    def finish(self, job):
        """Waits until the job has left the queue, and returns Slurm's record of it and its output."""
        wait_until(lambda: not self.run("squeue", "-h", "-j", job).stdout, pause_s=0.5)
        logs = [*self.folder.glob(f"slurm-{job}.out"), *self.folder.glob(f"slurm-{job}_*.out")]
        return self.run("scontrol", "show", "job", job).stdout, "".join(log.read_text() for log in logs)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need(os.geteuid() == 0 and shutil.which("slurmctld") and shutil.which("mpirun.openmpi"), "root, Slurm and Open MPI")
    stay_up = [shared("slurm-cluster.sh"), "sh", "-c", 'echo $$ "$SLURM_CONF"; cat']
    with subprocess.Popen(stay_up, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as daemons:
        yield Cluster(*daemons.stdout.readline().split(), tmp_path_factory.mktemp("it's $HOME"))


@pytest.mark.parametrize(
    ("site", "signalling"),
    [("", ["--batch", "--signal=USR1"]), (OPEN_MPI_SITE, ["--signal=TERM"])],
    ids=["mpich", "openmpi"],
)
def test_a_signalled_job_requeues_and_equals_one_process(cluster, train, tmp_path, finished_run, site, signalling):
    # Slurm warns the batch shell of the time limit, and the ranks of pre-emption.
    run, gate = tmp_path / 'a "run" #1 of $USER\'s `id` \\', Gate(tmp_path)
    (tmp_path / "site.yaml").write_text(site)
    job = cluster.submit(train, "--out", run, gate.model, "--nodes", 2, "--site", tmp_path / "site.yaml")
    wait_until(gate.is_reached)
    cluster.run("scancel", *signalling, job)
    wait_until(lambda: "stopping" in (cluster.folder / f"slurm-{job}.out").read_text())
    (tmp_path / "net.py").write_text("being edited for another run")
    gate.open()
    record, output = cluster.finish(job)
    assert all(field in record for field in ("JobState=COMPLETED", "Restarts=1", "NumNodes=2")), record + output
    assert f"JobName=kilonet-{run.name}\n" in record
    assert "interrupted after step 6" in output and "resuming after step 6" in output
    assert {line["ranks"] for line in records(run, "train")} == {2}
    assert_same_run(run, finished_run)


def test_a_job_that_keeps_dying_is_given_up(cluster, train, tmp_path):
    (tmp_path / "site.yaml").write_text("retries: 1")
    dying = hooked_model(tmp_path, "rank == 1 and os.kill(os.getpid(), signal.SIGKILL)", call=2)
    record, output = cluster.finish(cluster.submit(train, dying, "--nodes", 2, "--site", tmp_path / "site.yaml"))
    assert "JobState=FAILED" in record and "Restarts=1" in record and "2 attempts in a row" in output


@pytest.mark.parametrize("how", ["kilonet stop", "scancel"])
def test_a_job_that_its_user_ends_stays_ended(cluster, train, run, tmp_path, how):
    gate = Gate(tmp_path)
    job = cluster.submit(train, gate.model, "--nodes", 2)
    wait_until(gate.is_reached)
    cluster.run(*how.split(), job if how == "scancel" else run)
    gate.open()
    record, output = cluster.finish(job)
    assert "Restarts=0" in record and "not requeueing" in output, record + output


def test_a_sweep_is_an_array_and_a_diverged_run_is_not_requeued(cluster, train, run, finished_run):
    record, output = cluster.finish(cluster.submit(train, "--sweep", "optimizer.lr=0.1,1e30", "--sweep", "seed=0,1"))
    assert sorted(re.findall(r"JobState=(\w+)", record)) == ["COMPLETED"] * 2 + ["FAILED"] * 2
    assert record.count("Restarts=0") == 4
    assert "the run has diverged" in output and not list_checkpoints(run / "optimizer.lr=1e30,seed=1")
    assert_same_run(run / "optimizer.lr=0.1,seed=0", finished_run)
    assert records(run / "optimizer.lr=0.1,seed=1", "train")[0]["loss"] != records(finished_run, "train")[0]["loss"]


def test_the_script_to_edit_by_hand_runs(cluster, recipe, data, run, tmp_path, finished_run):
    script = (REPOSITORY / "deploy/train.sbatch").read_text()
    edits = {
        "#SBATCH --gpus-per-node=8": "",
        "=8": "=1",
        "runs/resnet50": run,
        "resnet50-goyal ": f"{recipe} ",
        "/datasets/imagenet": data,
        "cuda": "cpu",
    }
    for old, new in edits.items():
        script = script.replace(old, str(new))
    (tmp_path / "train.sbatch").write_text(script)
    cluster.finish(cluster.run("sbatch", "--parsable", tmp_path / "train.sbatch").stdout.strip())
    assert_same_run(run, finished_run)


@pytest.mark.parametrize("plugin", ["none", "pmix"])
def test_srun_with_the_wrong_plugin_is_refused(cluster, train, run, plugin):
    done = cluster.run("srun", "-N2", f"--mpi={plugin}", *command(*train), check=False)
    assert done.returncode == 2 and "srun --mpi=pmi2" in done.stderr and not run.exists()


def test_mpich_starts_with_garbage_in_uninitialised_memory(cluster, train, run, finished_run):
    dirty = "env", "MALLOC_PERTURB_=165"
    done = cluster.run("srun", "-K", "-N2", "--time=2", "--mpi=pmi2", *dirty, *command(*train))
    assert "mpi/pmi2" not in done.stderr
    assert_same_run(run, finished_run)


def test_a_job_that_exports_nothing_still_gives_its_ranks_the_sites_variables(cluster, train, run, tmp_path):
    (tmp_path / "site.yaml").write_text("sbatch: [--export=NONE]\nenvironment: {SITE: 010}")
    model = hooked_model(tmp_path, "print('SITE is', os.environ.get('SITE'))")
    job = cluster.submit(train, model, "--nodes", 2, "--site", tmp_path / "site.yaml")
    assert cluster.finish(job)[1].count("SITE is 010") == 2


def test_the_script_asks_again_when_squeue_and_scontrol_fail(cluster, train, run, tmp_path, finished_run):
    for name in ("squeue", "scontrol"):
        fails_once = f'#!/bin/sh\nmkdir "$0.failed" 2>/dev/null && exit 1\nexec {shutil.which(name)} "$@"\n'
        (tmp_path / name).write_text(fails_once)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "site.yaml").write_text(f"environment: {{PATH: '{tmp_path}:{os.environ['PATH']}'}}")
    stale = "'SLURM_RESTART_COUNT' in os.environ or exec('raise OSError(116, \"Stale file handle\", \"a file\")')"
    record, output = cluster.finish(
        cluster.submit(train, hooked_model(tmp_path, stale), "--site", tmp_path / "site.yaml")
    )
    assert "JobState=COMPLETED" in record and "Restarts=1" in record and "Stale file handle" in output, record + output
    assert len(list(tmp_path.glob("*.failed"))) == 2
    assert_same_run(run, finished_run)


@pytest.mark.parametrize("start", ["{} -n 2", "SLURM_OVERLAP=1 mpirun -n 2 {}", "{}"])
def test_an_interactive_shell_is_not_taken_for_a_rank(cluster, train, run, start):
    inner = start.format(shlex.join(command(*train)))
    shell = shlex.join(
        ["srun", "-N1", "-n2", "--time=2", "--mpi=pmi2", "--pty", "bash", "-c", f"[ $SLURM_PROCID != 0 ] || {inner}"]
    )
    done = cluster.run("script", "-qec", shell, "/dev/null")
    assert {line["ranks"] for line in records(run, "train")} == {1 if start == "{}" else 2}, done.stdout


def test_the_tasks_of_an_srun_in_that_shell_are_ranks(cluster, train, run):
    inner = shlex.join(["srun", "--overlap", "-n2", "--mpi=pmi2", *command(*train)])
    shell = shlex.join(["srun", "-N1", "-n2", "--time=2", "--pty", "bash", "-c", f"[ $SLURM_PROCID != 0 ] || {inner}"])
    done = cluster.run("script", "-qec", shell, "/dev/null")
    assert {line["ranks"] for line in records(run, "train")} == {2}, done.stdout
