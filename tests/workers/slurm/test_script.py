"""What kilonet slurm prints."""

import os
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet import InputError
from kilonet_workers.slurm.script import for_shell
from kilonet_workers.slurm.site import default_site_file, load_site, seconds_in
from tests.support.commands import REPOSITORY, kilonet, need, refusal, success

SITE = REPOSITORY / "deploy/site.yaml"
texts = st.text(st.sampled_from("$`'\"\\ ~#=,*!;(){}[]\n\r\t\x1b\u2019\u732b\udc80a-/"), max_size=8)


def shellcheck(script):
    need(shutil.which("shellcheck"), "shellcheck")
    done = subprocess.run(["shellcheck", "-"], input=script, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout


@settings(max_examples=15)
@given(st.lists(texts, min_size=40, max_size=40))
@example(["$(touch x)", "a=b", "--a=b", "~", "", "'", "\\", "\n#SBATCH", "a,b"])
def test_any_text_is_one_word_of_bash(words):
    script = f'#!/bin/bash\nwords=({" ".join(map(for_shell, words))})\nprintf "%s\\0" "${{words[@]}}"\n'
    assert subprocess.check_output(["bash", "-c", script]).split(b"\0")[:-1] == list(map(os.fsencode, words))
    shellcheck(script)


def test_the_scripts_in_deploy_pass_shellcheck():
    for name in ("train.sbatch", "mpirun.sh"):
        shellcheck((REPOSITORY / "deploy" / name).read_text())


def test_the_default_site_file_is_in_the_users_config_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    assert default_site_file() == tmp_path / ".config/kilonet/site.yaml"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
    assert default_site_file() == tmp_path / "other/kilonet/site.yaml"
    assert not list(tmp_path.iterdir())


def test_the_site_file_gives_defaults_and_options_win(train, tmp_path):
    (tmp_path / "kilonet").mkdir()
    shutil.copy(SITE, tmp_path / "kilonet/site.yaml")
    options = "--nodes", 4, "--partition", "other", "--time", 3, "--sweep", "seed=1,2,3"
    options += "batch=96", "sampling=balanced"  # a micro-batch for each GPU
    script = kilonet("slurm", *train[1:6], *options, env={"XDG_CONFIG_HOME": str(tmp_path)}).stdout
    wanted = "nodes=4 ntasks-per-node=8 partition=other account=my-project array=0-2 signal=B:USR1@60 mem=0"
    assert {f"#SBATCH --{option}" for option in wanted.split()} <= set(script.splitlines())
    assert "modules=(cuda/12.6 openmpi/4.1)" in script and "--mpi=pmix" in script and "--device cuda" in script
    shellcheck(script)


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("[cuda/12.6, openmpi/4.1]", "cuda/12.6 openmpi/4.1").replace('"', ""),
        lambda text: text.replace("mpi: openmpi", "mpi: Open MPI") + "ranks_per_node:\n",
    ],
)
def test_a_site_file_as_people_save_it(tmp_path, as_saved):
    (tmp_path / "site.yaml").write_bytes(as_saved(SITE.read_text()).encode())
    assert load_site(tmp_path / "site.yaml", {}) == load_site(SITE, {})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("partiton: gpu", "partiton: unknown key; did you mean 'partition'"),
        ("time: 4h", "time: should be minutes"),
        ("mpi: mvapich9", "mpi: "),
        ('account: "a\\n#SBATCH"', "account: should be one line"),
        ("sbatch: [-C a100]", r"sbatch\[0\]: should be --option"),
        ("environment: {A B: 1}", "environment: 'A B' cannot be"),
    ],
)
def test_a_bad_site_file_names_the_line_and_key(tmp_path, line, message):
    (tmp_path / "site.yaml").write_text(f"retries: 1\n{line}\n")
    with pytest.raises(InputError, match=f"site.yaml, line 2: {message}"):
        load_site(tmp_path / "site.yaml", {})


def test_slurms_forms_of_time():
    forms = {"90": 5400, "2:30": 150, "1:00:05": 3605, "1-2": 93600, "1-0:30": 88200, "2-00:00:01": 172801}
    assert {form: seconds_in(form) for form in forms} == forms


def test_each_task_of_a_sweep_over_several_keys_gets_its_own_values_and_folder(train, run):
    script = success("slurm", *train[1:], "--sweep", "seed=1,2", "--sweep", "augment.crop_scale=[0.1,1], [0.3, 1]")
    assert "#SBATCH --array=0-3" in script
    shellcheck(script)
    settings = script.partition("# ----")[0] + 'printf "%s\\n" "${train[@]: -5}"'
    words = subprocess.check_output(["bash", "-c", settings], env={"SLURM_ARRAY_TASK_ID": "3"}, text=True).splitlines()
    assert words == ["600", "seed=2", "augment.crop_scale=[0.3, 1]", "--out", f"{run}/augment.crop_scale=_0.3_1,seed=2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep", "optimizer.lr=0.1,fast"], "optimizer.lr: should be a valid number"),
        (["--sweep", "seed=1,1"], "would both write to"),
        (["--sweep", "seed"], "should be KEY=VALUE,VALUE"),
        (["--data", "nowhere", "--submit"], "nowhere: no such"),
        (["--submit"], "sbatch was not found"),
    ],
)
def test_bad_input_is_refused_before_it_waits_in_a_queue(train, arguments, message):
    assert message in refusal("slurm", *train[1:], *arguments, env={"PATH": "/nonexistent"})


def test_the_script_passes_on_a_gpus_number_and_no_nccl(train):
    script = kilonet("slurm", *train[1:], "--gpus-per-node", 1, "--device", "CUDA:1", "--no-nccl").stdout
    assert '--device "cuda:1"' in script and "--no-nccl" in script
