"""What kilonet slurm refuses before a job waits in the queue, and what it asks for."""

import re
import shlex
import shutil
import sys

import pytest

from kilonet.models.lookup import load_blueprint
from kilonet_workers.cli import slurm
from kilonet_workers.slurm import mpi_setup
from tests.support.commands import REPOSITORY, in_this_process, refusal, success


@pytest.fixture
def slurm_job(train, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "kilonet").mkdir()
    return "slurm", *train[1:6]


@pytest.fixture
def site(tmp_path):
    return (tmp_path / "kilonet/site.yaml").write_text


def directives(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", script, re.MULTILINE))


def test_slurm_refuses_with_the_same_messages_as_train(slurm_job, train, run, data, tmp_path, finished_run):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    other_run = shutil.copytree(finished_run, tmp_path / "other")
    faults = [
        ("--data", tmp_path / "empty"),
        ("--data", data / "train"),
        ("batch=96",),
        ("image_size=1",),
        ("precision=fp16",),
        ("--init", finished_run, "model=resnet18"),
        ("--from", finished_run),
        ("--out", other_run, "seed=3"),
        ("--out", tmp_path / "file"),
        ("--out", tmp_path / "file/run"),
        ("--out", data / "train/run"),
        ("--stage", "tmp"),
    ]
    for fault in faults:
        assert refusal(*slurm_job, "--device", "cpu", *fault) == refusal(*train, *fault), fault
    assert not run.exists()


def test_inputs_that_only_the_nodes_see(slurm_job):
    for missing in (("--data", "/scratch/data"), ("--init", "/scratch/net.safetensors")):
        assert "give --inputs-on-nodes" in refusal(*slurm_job, *missing)
        assert missing[1] in success(*slurm_job, *missing, "--inputs-on-nodes")


def test_submit_refuses_gpus_without_cupy(slurm_job, monkeypatch):
    monkeypatch.setattr(slurm, "find_spec", lambda name: None)
    assert f"{sys.executable} has no CuPy" in refusal(*slurm_job, "--gpus-per-node", 4, "--submit")


def test_idle_gpus_are_refused_and_each_remedy_fills_them(slurm_job):
    job = *slurm_job[2:], "--inputs-on-nodes", "--nodes", 4, "--gpus-per-node", 8
    message = refusal("slurm", "resnet50-v1", *job)
    assert "24 of the 32 GPUs would be idle" in message and not re.search(r"[ ,]batch=", message)
    (recipe,) = re.findall(r"the recipe ([\w-]+)", message)
    assert load_blueprint(recipe).recipe.schedule.warmup_epochs == 5
    for remedy in (("resnet50-v1", "micro_batch=8"), ("resnet50-v1", "--nodes", "1"), (recipe,)):
        assert " ".join(remedy[1:]) in message and "idle" not in in_this_process("slurm", *job, *remedy).stderr
    for idling in (("--ranks-per-node", 4), ("--device", "cpu"), ("--device", "cuda:0")):
        assert "idle" in refusal("slurm", recipe, *job, *idling)
    assert "wait for 11% of the time" in in_this_process("slurm", recipe, *job, "--nodes", 6).stderr


def test_a_stored_run_is_only_advised_to_take_fewer_gpus(slurm_job, finished_run):
    assert refusal(*slurm_job, "--out", finished_run, "--gpus-per-node", 6).endswith("Give --nodes 1 --gpus-per-node 4")


def test_every_slurm_command_in_the_docs_fills_its_gpus(slurm_job, tmp_path):
    pages = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]
    commands = [line for page in pages for line in re.findall(r"^kilonet (slurm .*--gpus.*)", page.read_text(), re.M)]
    assert len(commands) >= 2
    for line in commands:
        done = in_this_process(*shlex.split(line.replace("--submit", "--inputs-on-nodes"), comments=True), cwd=tmp_path)
        assert done.returncode == 0 and "GPU" not in done.stderr, (line, done.stderr)


@pytest.mark.parametrize(
    ("text", "options", "asked"),
    [
        ("", ("--gpus-per-node", "a100:4"), {"gpus-per-node": "a100:4"}),
        ("gpus_per_node: 2080:4", (), {"gpus-per-node": "2080:4"}),
        ("sbatch: ['--gres=lscratch:9,gpu:a100:4']", (), {"gres": "lscratch:9,gpu:a100:4"}),
        ("sbatch: [--gres=gpu:4]", ("--gpus-per-node", 4), {"gres": "gpu:4"}),
        ("sbatch: [--gpus=4]", (), {"gpus": "4"}),
        ("sbatch: [--gpus-per-task=1, --ntasks-per-node=4]", (), {"gpus-per-task": "1"}),
    ],
)
def test_each_way_of_asking_for_gpus_gets_a_rank_for_each(slurm_job, site, text, options, asked):
    site(text)
    found = directives(script := success(*slurm_job, *options))
    assert {key: value for key, value in found.items() if key.startswith("g")} == asked
    assert found["ntasks-per-node"] == "4" and "--device cuda" in script


def test_two_ways_that_disagree_are_refused(slurm_job, site):
    site("sbatch: [--gres=gpu:2]")
    assert "gpus_per_node for 4 and the site's --gres for 2" in refusal(*slurm_job, "--gpus-per-node", 4)


def test_the_site_files_text_stays_as_it_was_written(slurm_job, site):
    site(
        "account: 123456\npartition: 0100\nmodules: [1.10]\nenvironment: {A: 010, B: yes, C: 1.50, D: , E: 1e3, F: 1_0}"
    )
    script = success(*slurm_job)
    assert directives(script).items() >= {"account": "123456", "partition": "0100"}.items() and "=(1.10)" in script
    assert re.findall(r"^export \w=(.*)", script, re.MULTILINE) == ["010", "yes", "1.50", '""', "1e3", "1_0"]


def test_memory_follows_the_job_unless_the_user_sets_it(slurm_job, site, tmp_path):
    def megabytes(*options):
        return int(directives(success(*slurm_job, *options))["mem"].removesuffix("M"))

    one = megabytes()
    assert one < megabytes("--workers", 3)
    assert 3 * one < megabytes("--ranks-per-node", 4) < megabytes("--gpus-per-node", 4)
    assert megabytes("--sweep", "model=resnet18,resnet50") == megabytes("model=resnet50") > megabytes("model=resnet18")
    for text, mem in (
        ("mem: 64 GB", "64G"),
        ("mem: default", None),
        ("sbatch: [--mem-per-cpu=2G]", None),
        ("sbatch: [--exclusive]", "0"),
    ):
        site(text)
        assert directives(success(*slurm_job)).get("mem") == mem


def test_several_nodes_on_the_mpi_extras_mpich_give_a_warning(slurm_job):
    def warns(*options):
        return "mpi extra's MPICH" in in_this_process(*slurm_job, *options).stderr

    assert warns("--nodes", 2) and not warns("--ranks-per-node", 2) and not warns("--nodes", 2, "--mpi", "openmpi")
    assert "export MPI4PY_MPIABI=openmpi" in success(*slurm_job, "--mpi", "openmpi")


@pytest.mark.parametrize(
    ("library", "text", "plugin"),
    [
        ("MPI VERSION    : CRAY MPICH version 8.1.28.29 (ANL base 3.4a2)", "", "cray_shasta"),
        ("Intel(R) MPI Library 2021.13 for Linux* OS", "", "pmi2"),
        ("MPICH Version: 4.2.0\nMPICH configure: --with-pmi=pmix --with-pmix=/usr", "mpi: mpich", "pmix"),
        ("MPICH Version: 4.2.0\nMPICH configure: --without-pmix", "", "pmi2"),
        ("Open MPI v5.0.3", "", "pmix"),
        ("Open MPI v5.0.3", "modules: [mpich]", None),
        ("Open MPI v5.0.3", "modules: [cray-mpich-abi]\nmpi: Cray MPICH", "cray_shasta"),
        ("Open MPI v5.0.3", "mpi: cray", "cray_shasta"),
        ("Some MPI 1.0", "", None),
    ],
)
def test_srun_gets_the_librarys_plugin_or_else_the_sites_default(
    slurm_job, site, tmp_path, monkeypatch, library, text, plugin
):
    """No such library can be installed here, so each is represented by its version text."""
    monkeypatch.setattr(mpi_setup, "library_description", lambda: library)
    monkeypatch.setattr(mpi_setup, "distributions", lambda name: ())
    (tmp_path / "libpmi2.so").touch()
    site(text)
    done = in_this_process(*slurm_job, "--nodes", 2, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert re.findall(r"^launch=.* --mpi=(\w+)", done.stdout, re.MULTILINE) == ([plugin] if plugin else [])
    assert (f"export I_MPI_PMI_LIBRARY={tmp_path}/libpmi2.so" in done.stdout) == ("Intel" in library)
    assert ("cray-mpich-abi" in done.stderr) == (text == "mpi: cray")
